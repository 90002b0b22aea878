//! Builds or reshapes one JSON object off the data path. The values that it does not touch keep their bytes.

use std::borrow::Cow;

use super::json;

#[derive(Clone, Debug, Default)]
pub struct Object<'a>(Vec<(Cow<'a, str>, Cow<'a, [u8]>)>);

impl<'a> Object<'a> {
    pub fn new() -> Self {
        Self::default()
    }

    /// The result is empty if `raw` is not an object.
    pub fn of(raw: &'a [u8]) -> Self {
        json::members(raw).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.iter().rfind(|(name, _)| name == key).map(|(_, value)| value.as_ref())
    }

    /// Gives a key this raw JSON, in its old place if it had one.
    pub fn with(mut self, key: &'a str, raw: impl AsRef<[u8]>) -> Self {
        let value = Cow::Owned(raw.as_ref().to_vec());
        match self.0.iter_mut().rfind(|(name, _)| name == key) {
            Some((_, old)) => *old = value,
            None => self.0.push((key.into(), value)),
        }
        self
    }

    pub fn with_text(self, key: &'a str, text: &str) -> Self {
        self.with(key, json::quote(text))
    }

    pub fn with_some(self, key: &'a str, raw: Option<impl AsRef<[u8]>>) -> Self {
        raw.into_iter().fold(self, |object, raw| object.with(key, raw))
    }

    pub fn without(mut self, keys: &[&str]) -> Self {
        self.0.retain(|(name, _)| !keys.contains(&name.as_ref()));
        self
    }

    /// Reshapes the object under a key, if there is one.
    pub fn within(self, key: &'a str, reshape: impl FnOnce(Object) -> Object) -> Self {
        let inner = self.get(key).filter(|raw| is_object(raw)).map(|raw| reshape(Object::of(raw)).finish());
        self.with_some(key, inner)
    }

    /// Adds an empty object under a key that holds none.
    pub fn ensuring(self, key: &'a str) -> Self {
        if self.get(key).is_some_and(is_object) { self } else { self.with(key, "{}") }
    }

    pub fn finish(&self) -> Vec<u8> {
        let members = self.0.iter().map(|(key, value)| [json::quote(key).as_bytes(), b":", value].concat());
        enclose(b'{', members, b'}')
    }
}

impl<'a, K: Into<Cow<'a, str>>, V: Into<Cow<'a, [u8]>>> FromIterator<(K, V)> for Object<'a> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(members: I) -> Self {
        Self(members.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

pub fn is_object(raw: &[u8]) -> bool {
    raw.starts_with(b"{")
}

/// Gives the raw value at the end of a chain of keys. `null` counts as absent.
pub fn at<'a>(raw: &'a [u8], path: &[impl AsRef<str>]) -> Option<&'a [u8]> {
    path.iter().try_fold(raw, |raw, key| json::member(raw, key.as_ref())).filter(|&raw| raw != b"null")
}

pub fn text_at<'a>(raw: &'a [u8], path: &[&str]) -> Option<Cow<'a, str>> {
    json::string(at(raw, path)?)
}

pub fn array(elements: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    enclose(b'[', elements, b']')
}

fn enclose(opener: u8, parts: impl IntoIterator<Item = impl AsRef<[u8]>>, closer: u8) -> Vec<u8> {
    let mut text = vec![opener];
    for (index, part) in parts.into_iter().enumerate() {
        text.extend((index > 0).then_some(b','));
        text.extend_from_slice(part.as_ref());
    }
    text.push(closer);
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn untouched_values_keep_their_order_and_exact_text() {
        let object = Object::of(br#"{"z":1e400,"gone":0,"in":{"a":1.10},"s":"\ud800"}"#);
        let reshaped = object.without(&["gone"]).within("in", |inner| inner.with_text("b", "\"")).finish();
        assert_eq!(reshaped, br#"{"z":1e400,"in":{"a":1.10,"b":"\""},"s":"\ud800"}"#);
    }
}
