//! Bytes that wait. An empty backlog owns no buffer, as a worker may have tens of thousands.

#[derive(Default)]
pub struct Backlog {
    bytes: Vec<u8>,
    start: usize,
}

impl Backlog {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// For adding to the end.
    #[inline]
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    pub fn consume(&mut self, len: usize) {
        self.start += len;
        if self.start == self.bytes.len() {
            *self = Self::default();
        } else if self.start > self.bytes.len() / 2 {
            *self = Self { bytes: self.bytes().to_vec(), start: 0 };
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Offers what waits and then `fresh` to `take`, and keeps what that leaves. With nothing waiting, `fresh` is not
    /// copied first.
    #[inline]
    pub fn offer<T>(&mut self, fresh: &[u8], take: impl FnOnce(&[u8]) -> (usize, T)) -> (usize, T) {
        if self.is_empty() {
            let (len, result) = take(fresh);
            self.push(&fresh[len..]);
            return (len, result);
        }
        self.push(fresh);
        let (len, result) = take(self.bytes());
        self.consume(len);
        (len, result)
    }
}

impl AsRef<[u8]> for Backlog {
    fn as_ref(&self) -> &[u8] {
        self.bytes()
    }
}
