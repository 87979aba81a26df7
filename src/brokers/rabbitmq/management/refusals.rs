//! What it means to a person when the management API refuses a call.

use reqwest::StatusCode;
use tokio::time::Instant;

use super::ManagementApi;
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::login::Credentials;
use crate::brokers::rabbitmq::permissions::{self, quoted};
use crate::config::LoginMethod;
use crate::lock;

impl ManagementApi {
    pub(super) fn tag_remedy(&self, tag: &str) -> String {
        let login = self.login.get();
        if login.method == LoginMethod::Token {
            return format!(
                "have the identity provider add the scope rabbitmq.tag:{tag} to the token"
            );
        }
        let user = quoted(login.user.as_deref().unwrap_or_default());
        format!(
            "add the tag {tag} to those that the management UI's Admin page or `rabbitmqctl list_users` shows for {user}, or name a user with that tag as `management_user`"
        )
    }

    pub(super) fn refused(
        &self,
        credentials: &Credentials,
        status: StatusCode,
        reason: &str,
    ) -> BrokerError {
        let api = format!("the management API at {}", self.place());
        if !matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return BrokerError::transient(format!("{api} answered {status}: {reason}"));
        }
        let who = credentials.who();
        let lacks = |tag| {
            BrokerError::config(format!("{who} lacks the tag {tag} for {api}"))
                .with_remedy(self.tag_remedy(tag))
        };
        let login = &credentials.login;
        let failure = match reason {
            "Not administrator user" => return lacks("administrator"),
            "Not monitor user" => return lacks("monitoring"),
            "Not management user" => lacks("monitoring"),
            _ if reason.contains("basic auth disabled") => BrokerError::config(format!("{api} takes no passwords, as `management.disable_basic_auth` is set")).with_remedy("set `oauth.token_url` or `oauth.token_file`, and leave `management_user` out"),
            _ if reason.contains("not authorised to access") => BrokerError::config(format!("{api} does not show the virtual host to {who}")).with_remedy(permissions::REMEDY),
            _ if login.method == LoginMethod::Token => credentials.refusal(&api),
            _ => credentials.refusal(&api).with_remedy(match (self.has_own_login, &login.password_file) {
                (true, _) => "check `management_user` and `management_password`",
                (_, Some(_)) => "check `user` and what `password_file` holds",
                _ => "check the user and password, or set `management_user` and `management_password`",
            }),
        };
        credentials.report_refusal();
        *lock(&self.refusal) = Some((Instant::now(), login.clone(), failure.clone()));
        failure
    }
}
