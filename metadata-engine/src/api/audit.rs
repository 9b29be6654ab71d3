use dice_proto::audit_server::Audit;
use dice_proto::{AuditEvent, ListAuditEventsRequest, ListAuditEventsResponse, Role};
use tonic::{Request, Response};

use super::filter::{Filter, Kind};
use super::paging::{Page, Range};
use super::{Api, Reply};
use crate::auth::Caller;
use crate::records::{AuditRecord, oldest_first};

const FIELDS: &[(&str, Kind)] = &[
    ("author", Kind::Text),
    ("action", Kind::Text),
    ("resource", Kind::Text),
    ("team", Kind::Text),
    ("time", Kind::Time),
];

fn field(event: &AuditRecord, name: &str) -> String {
    match name {
        "author" => event.author.clone(),
        "action" => event.action.clone(),
        "resource" => event.resource.clone(),
        "team" => event.team.clone().unwrap_or_default(),
        _ => oldest_first(event.time),
    }
}

#[tonic::async_trait]
impl Audit for Api {
    async fn list_audit_events(&self, request: Request<ListAuditEventsRequest>) -> Reply<ListAuditEventsResponse> {
        let (caller, request) = Caller::of(request, Role::Admin)?;
        let (filter, page) = (
            Filter::parse(&request.filter, FIELDS)?,
            Page::new(request.page_size, &request.page_token, &request.filter)?,
        );
        let range = Range::of_teams(&caller, filter.exactly("team")).unwrap_or(Range::all("by_time"));
        let keep = |event: &AuditRecord| filter.admits(|name| field(event, name));
        let (found, next_page_token) = page.read_within(&self.db, range, filter.window("time"), keep).await?;
        let events = found.into_iter().map(|AuditRecord { time, author, action, resource, team, detail, .. }| {
            AuditEvent { time: Some(time.into()), author, action, resource, team: team.unwrap_or_default(), detail }
        });
        Ok(Response::new(ListAuditEventsResponse { events: events.collect(), next_page_token }))
    }
}
