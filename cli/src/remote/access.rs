//! Tokens and the audit log.

use chrono::Utc;
use clap::{Args, Subcommand};
use dice_core::{Error, Result};
use dice_job_spec::Span;
use dice_proto::*;

use super::{Client, listed, moment, reply, short};
use crate::Exit;
use crate::output::grid;

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Make a token, and print it. It cannot be shown again
    Create {
        #[arg(long, value_parser = ["viewer", "editor", "admin"])]
        role: String,
        /// A team, or '*' for all; may be repeated [default for an admin: your own]
        #[arg(long = "team", value_name = "TEAM", value_delimiter = ',')]
        teams: Vec<String>,
        /// Who or what uses it, for revisions and the audit log
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        description: String,
        /// How long it lasts, such as 90d [default: until it is revoked]
        #[arg(long, value_name = "DURATION")]
        expires: Option<Span>,
    },
    /// List tokens
    List,
    /// Revoke a token
    Revoke {
        /// The id that `list` shows, or the token itself
        id: String,
    },
}

#[derive(Args)]
pub struct AuditCommand {
    /// Such as 'action = job.* AND team = sales'
    #[arg(long, default_value = "", hide_default_value = true)]
    filter: String,
    /// The most events to list
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: usize,
}

fn table(tokens: &[Token]) -> String {
    let row = |token: &Token| {
        let state = match (token.revoke_time, token.expire_time) {
            (Some(_), _) => "revoked".to_owned(),
            (None, Some(end)) if end <= Utc::now().into() => "expired".to_owned(),
            (None, Some(_)) => format!("valid until {}", moment(token.expire_time)),
            (None, None) => "valid".to_owned(),
        };
        let role = token.role().as_str_name().to_lowercase();
        vec![
            short(&token.name).to_owned(),
            role,
            token.teams.join(","),
            moment(token.create_time),
            token.author.clone(),
            state,
            token.description.clone(),
        ]
    };
    grid(&["ID", "ROLE", "TEAMS", "CREATED", "BY", "STATE", "DESCRIPTION"], tokens.iter().map(row))
}

impl TokenCommand {
    pub async fn execute(&self, client: &Client) -> Result<Exit> {
        match self {
            Self::Create { role, teams, description, expires } => {
                let role = Role::from_str_name(&role.to_uppercase()).unwrap_or_default();
                if teams.is_empty() && role != Role::Admin {
                    return Err(Error::config("give --team TEAM, or --team '*' for all teams"));
                }
                let expire_time = expires.map(|span| (Utc::now() + span.duration()).into());
                let token = Some(Token {
                    role: role.into(),
                    teams: teams.clone(),
                    description: description.clone(),
                    expire_time,
                    ..Default::default()
                });
                client.show(&reply(client.tokens().create_token(CreateTokenRequest { token })).await?, |token| {
                    format!("{}\n", token.secret())
                });
            }
            Self::List => {
                let page = async |page_size, page_token| {
                    let page = reply(client.tokens().list_tokens(ListTokensRequest { page_size, page_token })).await?;
                    Ok((page.tokens, page.next_page_token))
                };
                client.show(&listed(usize::MAX, page).await?, |tokens| table(tokens));
            }
            Self::Revoke { id } => {
                let name = format!("tokens/{}", id.split('_').nth(1).unwrap_or(id));
                client.show(&reply(client.tokens().revoke_token(RevokeTokenRequest { name })).await?, |token| {
                    table(std::slice::from_ref(token))
                });
            }
        }
        Ok(Exit::Done)
    }
}

impl AuditCommand {
    pub async fn execute(&self, client: &Client) -> Result<Exit> {
        let page = async |page_size, page_token| {
            let request = ListAuditEventsRequest { page_size, page_token, filter: self.filter.clone() };
            let page = reply(client.audit().list_audit_events(request)).await?;
            Ok((page.events, page.next_page_token))
        };
        client.show(&listed(self.limit, page).await?, |events| {
            let row = |event: &AuditEvent| {
                vec![
                    moment(event.time),
                    event.author.clone(),
                    event.action.clone(),
                    event.resource.clone(),
                    event.detail.clone(),
                ]
            };
            grid(&["TIME", "AUTHOR", "ACTION", "RESOURCE", "DETAIL"], events.iter().map(row))
        });
        Ok(Exit::Done)
    }
}
