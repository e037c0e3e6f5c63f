//! Asking a registry which manifests name another as their subject.

use http::{Method, header};

use super::Remote;
use crate::oci::{Digest, MediaType};
use crate::{Document, Error, MAX_MANIFEST_SIZE, Result};

const MAX_PAGES: usize = 32;

impl Remote {
    /// The pages of the list, or `None` from a registry without the referrers API.
    pub async fn referrers(&self, subject: &Digest) -> Result<Option<Vec<Document>>> {
        let mut request = self
            .request(Method::GET, &format!("referrers/{subject}"))
            .header(header::ACCEPT, MediaType::ImageIndex.as_ref());
        let what = || format!("the referrers of {}", self.describe(subject));
        let mut pages = Vec::new();
        // All pages together may be as large as one manifest.
        let mut room = MAX_MANIFEST_SIZE;
        while pages.len() < MAX_PAGES {
            let get = || async {
                let mut response = self.send(&request).await?.success(what).await?;
                let next = response
                    .header("link")
                    .and_then(next_page)
                    .and_then(|to| response.url.join(to).ok());
                Ok((response.bytes(room).await?, next))
            };
            let (bytes, next) = match self.host.retry().few_tries().run(get).await {
                Err(Error::NotFound { .. } | Error::Refused { .. }) if pages.is_empty() => {
                    return Ok(None);
                }
                other => other?,
            };
            room -= bytes.len() as u64;
            pages.push(Document::new(MediaType::ImageIndex, bytes));
            match next.filter(|url| self.host.is_origin_of(url)) {
                Some(url) => request.url = url,
                None => return Ok(Some(pages)),
            }
        }
        Err(Error::unusable(what(), format!("there are more than {MAX_PAGES} pages of them")))
    }
}

/// From `<URL>; rel="next"`.
fn next_page(links: &str) -> Option<&str> {
    let mut links = links.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, rest)| rest.replace('"', "").contains("rel=next")).map(|(url, _)| url)
}
