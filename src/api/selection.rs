//! The selection of messages in a URL's query, which browsing, grouping and exports share.

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use utoipa::IntoParams;
use utoipa::openapi::path::{Parameter, ParameterBuilder, ParameterIn};
use utoipa::openapi::{ObjectBuilder, Required, Type};

use super::problem::{Problem, Query};
use crate::model::repair::Select;

/// The conditions of a job's `select`, with `node` and `limit`. Browsing also has an `offset`.
pub struct Selection {
    pub select: Select,
    pub offset: Option<usize>,
}

impl Selection {
    /// For a route that has no pages.
    pub fn without_offset(self) -> Result<Select, Problem> {
        match self.offset {
            Some(_) => {
                Err(Problem::bad_parameter("offset", "only browsing takes one; leave it out"))
            }
            None => Ok(self.select),
        }
    }
}

impl<S: Sync> FromRequestParts<S> for Selection {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let Query(parameters) =
            Query::<Vec<(String, String)>>::from_request_parts(parts, state).await?;
        let mut selection = Self { select: Select::default(), offset: None };
        for (name, value) in parameters.into_iter().filter(|(_, value)| !value.trim().is_empty()) {
            let not_a_number =
                |_| Problem::bad_parameter(&name, "give a whole number, with digits alone");
            let number = || value.trim().parse().map(Some).map_err(not_a_number);
            match name.as_str() {
                "offset" => selection.offset = number()?,
                "limit" => selection.select.limit = number()?,
                "node" => selection.select.node = Some(value),
                _ if selection.select.add_condition(&name, &value) => {}
                _ => {
                    let known = Select::CONDITIONS.map(|(name, _)| name).join(", ");
                    let remedy = format!(
                        "it is unknown or given twice; give {known}, node, limit or offset"
                    );
                    return Err(Problem::bad_parameter(&name, remedy));
                }
            }
        }
        Ok(selection)
    }
}

impl IntoParams for Selection {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let conditions = Select::CONDITIONS.into_iter().chain([("node", "Only on this node")]);
        let parameters = conditions.map(|(name, meaning)| {
            ParameterBuilder::new()
                .name(name)
                .parameter_in(ParameterIn::Query)
                .required(Required::False)
                .description(Some(format!("{meaning}, as in a job's `select`.")))
                .schema(Some(ObjectBuilder::new().schema_type(Type::String)))
                .build()
        });
        parameters.collect()
    }
}
