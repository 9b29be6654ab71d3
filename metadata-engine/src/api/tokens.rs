use dice_proto::tokens_server::Tokens;
use dice_proto::*;
use tonic::{Request, Response, Status};

use super::paging::{Page, Range};
use super::{Api, Reply, id_in, required, team_list};
use crate::auth::{ALL_TEAMS, Caller, USER_TOKEN, new_secret};
use crate::records::{Batch, TokenRecord, digest, new_id, now};

/// Whether a token reaches no further than the caller's own.
fn is_within(caller: &Caller, token: &TokenRecord) -> bool {
    token.teams.iter().all(|team| caller.sees(Some(team)))
}

fn audit(caller: &Caller, batch: &mut Batch, action: &str, token: &TokenRecord) {
    let team = if let [team] = &token.teams[..] { Some(team.as_str()).filter(|team| *team != ALL_TEAMS) } else { None };
    let detail =
        format!("{} of {} {}", token.role.as_str_name().to_lowercase(), token.teams.join(", "), token.description);
    caller.audit(batch, action, &format!("tokens/{}", token.id), team, detail.trim().to_owned());
}

#[tonic::async_trait]
impl Tokens for Api {
    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<Token> {
        let (caller, request) = Caller::of(request, Role::Admin)?;
        let (mut given, id) = (required(request.token, "token")?, new_id());
        if given.teams.is_empty() && given.role() == Role::Admin {
            given.teams = caller.teams().map_or(vec![ALL_TEAMS.to_owned()], <[_]>::to_vec);
        }
        let secret = new_secret(USER_TOKEN, &id);
        let token = TokenRecord {
            id,
            hash: digest(&secret),
            role: required(Some(given.role()).filter(|role| *role != Role::Unspecified), "role")?,
            teams: team_list(required(Some(given.teams).filter(|teams| !teams.is_empty()), "teams")?, "teams")?,
            description: given.description,
            author: caller.author(),
            created_at: now(),
            // Or a token could outlive its expiry by making another.
            expires_at: given.expire_time.map(Into::into).into_iter().chain(caller.expires_at()).min(),
            revoked_at: None,
        };
        if token.description.len() > 200 || token.description.contains(char::is_control) {
            return Err(Status::invalid_argument("a description is one line of up to 200 bytes"));
        }
        if token.expires_at.is_some_and(|end| end <= token.created_at) {
            return Err(Status::invalid_argument("expire_time has passed"));
        }
        if !is_within(&caller, &token) {
            return Err(Status::permission_denied("a token can be made only for the caller's own teams"));
        }
        let step = || async {
            let mut batch = Batch::default();
            batch.create(&token);
            audit(&caller, &mut batch, "token.create", &token);
            Ok((batch, ()))
        };
        self.db.transact(step).await?;
        Ok(Response::new(Token { secret: Some(secret), ..token.to_api() }))
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Reply<ListTokensResponse> {
        let (caller, request) = Caller::of(request, Role::Admin)?;
        let page = Page::new(request.page_size, &request.page_token, &"tokens")?;
        let (tokens, next_page_token) =
            page.read(&self.db, Range::all("by_name"), |token| is_within(&caller, token)).await?;
        Ok(Response::new(ListTokensResponse {
            tokens: tokens.iter().map(TokenRecord::to_api).collect(),
            next_page_token,
        }))
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Reply<Token> {
        let (caller, request) = Caller::of(request, Role::Admin)?;
        let id = id_in(&request.name, "tokens")?;
        let step = || async {
            let found = self.db.get::<TokenRecord>(id).await?.filter(|token| is_within(&caller, token));
            let (mut token, mut batch) =
                (found.ok_or_else(|| Status::not_found("there is no token with that id"))?, Batch::default());
            if token.revoked_at.is_none() {
                token.revoked_at = Some(now());
                batch.update(&token);
                audit(&caller, &mut batch, "token.revoke", &token);
            }
            Ok((batch, token.to_api()))
        };
        self.db.transact(step).await.map(Response::new)
    }
}
