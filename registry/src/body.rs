//! The bytes of a blob, or of a part of one, as they arrive.

use std::fmt;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};

use crate::{Error, Result};

/// Yields exactly the bytes asked for, or an error. Dropping it cancels the transfer.
pub struct Body {
    remaining: u64,
    pieces: BoxStream<'static, Result<Bytes>>,
}

impl Body {
    /// The `len` bytes that `pieces` yields. The stream is not polled once they have come.
    pub fn from_stream(
        len: u64,
        pieces: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> Self {
        Self { remaining: len, pieces: pieces.fuse().boxed() }
    }

    /// How many bytes are still to come.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// The next piece, never empty. Cancelling this call loses no bytes.
    pub async fn next(&mut self) -> Option<Result<Bytes>> {
        while self.remaining > 0 {
            match self.pieces.next().await {
                Some(Ok(piece)) if piece.is_empty() => {}
                Some(Ok(piece)) if piece.len() as u64 <= self.remaining => {
                    self.remaining -= piece.len() as u64;
                    return Some(Ok(piece));
                }
                Some(Err(error)) => return Some(Err(error)),
                Some(Ok(_)) | None => {
                    let reason = "its source sent more or fewer bytes than it announced";
                    return Some(Err(Error::unusable("a blob", reason)));
                }
            }
        }
        None
    }

    /// All that remains, in one buffer.
    pub async fn collect(mut self) -> Result<Bytes> {
        // The length is the image's claim, so only so much is set aside on trust.
        const MAX_RESERVATION: u64 = 64 << 20;
        let first = self.next().await.transpose()?.unwrap_or_default();
        if self.remaining() == 0 {
            return Ok(first);
        }
        let mut all =
            Vec::with_capacity(first.len() + self.remaining().min(MAX_RESERVATION) as usize);
        all.extend_from_slice(&first);
        while let Some(piece) = self.next().await {
            all.extend_from_slice(&piece?);
        }
        Ok(all.into())
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Body({} bytes to come)", self.remaining)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, stream};

    use super::*;

    #[tokio::test]
    async fn a_body_has_exactly_its_length() {
        let body = |len| {
            Body::from_stream(len, stream::iter(["ab", "", "cd"].map(|piece| Ok(piece.into()))))
        };
        assert_eq!(body(4).collect().await.unwrap(), "abcd");
        for wrong in [3, 5] {
            let error = body(wrong).collect().await.unwrap_err();
            assert!(error.to_string().contains("more or fewer bytes"), "{error}");
        }
    }

    #[tokio::test]
    async fn a_cancelled_call_loses_nothing() {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let mut body = Body::from_stream(2, stream::once(async { Ok(receiver.await.unwrap()) }));
        assert!(body.next().now_or_never().is_none());
        sender.send(Bytes::from("ab")).unwrap();
        assert_eq!(body.next().await.unwrap().unwrap(), "ab");
    }
}
