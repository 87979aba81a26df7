//! The managed services whose host names tell which defaults and remedies fit.

use super::endpoint::Endpoint;

impl Endpoint {
    fn is_under(&self, domain: &str) -> bool {
        self.host.to_ascii_lowercase().trim_end_matches('.').ends_with(domain)
    }

    pub fn is_cloudamqp(&self) -> bool {
        self.is_under(".cloudamqp.com")
    }

    pub fn is_confluent_cloud(&self) -> bool {
        self.is_under(".confluent.cloud")
    }

    /// The region in a name such as `b-1.shop.abc123.c2.kafka.eu-west-1.amazonaws.com`.
    pub(super) fn msk_region(&self) -> Option<String> {
        let host = self.host.to_ascii_lowercase();
        let mut labels = host.rsplit_once(".amazonaws.com")?.0.rsplit('.');
        let (region, service) = (labels.next()?, labels.next()?);
        service.starts_with("kafka").then(|| region.to_owned())
    }
}
