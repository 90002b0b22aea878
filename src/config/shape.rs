//! One table of keys drives both the reading of a section and the listing of its settings.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::marker::PhantomData;

use super::entry::{Entry, dotted};
use super::keys;

/// A setting is one key with the value in effect. `shown` may be rounded or hidden, so only `exact` tells whether it
/// changed.
pub struct Setting {
    pub key: String,
    pub shown: String,
    pub exact: String,
}

pub struct Key<T> {
    pub name: &'static str,
    pub read: fn(&mut T, &Entry),
    pub list: fn(&T, String, &mut Vec<Setting>),
}

pub trait Keyed: Sized + 'static {
    const KEYS: &[Key<Self>];
    /// These keys are allowed in the same table, but other code reads them.
    const OTHER_KEYS: &[&str] = &[];
}

/// A shape is the kind of value that a key holds. Reading changes only what the file sets, which is how defaults merge.
pub trait Shape {
    type Value;
    fn read(value: &mut Self::Value, entry: &Entry);
    fn list(value: &Self::Value, key: String, settings: &mut Vec<Setting>);
}

/// A scalar is a value that the file replaces whole, rather than key by key.
pub trait Scalar {
    type Value: Debug;
    fn parse(entry: &Entry) -> Result<Self::Value, String>;
    fn show(value: &Self::Value) -> String;
}

impl<S: Scalar> Shape for S {
    type Value = S::Value;

    fn read(value: &mut S::Value, entry: &Entry) {
        if let Some(read) = entry.accept(S::parse(entry)) {
            *value = read;
        }
    }

    fn list(value: &S::Value, key: String, settings: &mut Vec<Setting>) {
        settings.push(Setting { key, shown: S::show(value), exact: format!("{value:?}") });
    }
}

pub struct Optional<S>(PhantomData<S>);

impl<S: Scalar> Shape for Optional<S> {
    type Value = Option<S::Value>;

    fn read(value: &mut Self::Value, entry: &Entry) {
        *value = entry.accept(S::parse(entry));
    }

    fn list(value: &Self::Value, key: String, settings: &mut Vec<Setting>) {
        if let Some(value) = value {
            S::list(value, key, settings);
        }
    }
}

/// A map is a table whose keys the user chooses, such as `env`.
pub struct Map<S>(PhantomData<S>);

impl<S: Shape<Value: Default>> Shape for Map<S> {
    type Value = BTreeMap<String, S::Value>;

    fn read(map: &mut Self::Value, entry: &Entry) {
        for child in entry.children() {
            S::read(map.entry(child.name().to_owned()).or_default(), &child);
        }
    }

    fn list(map: &Self::Value, key: String, settings: &mut Vec<Setting>) {
        map.iter().for_each(|(name, value)| S::list(value, dotted(&key, name), settings));
    }
}

/// A section is a table with a fixed set of keys, such as `breaker`.
pub struct Section<T>(PhantomData<T>);

impl<T: Keyed> Shape for Section<T> {
    type Value = T;

    fn read(section: &mut T, entry: &Entry) {
        read_section(section, entry);
    }

    fn list(section: &T, key: String, settings: &mut Vec<Setting>) {
        T::KEYS.iter().for_each(|child| (child.list)(section, dotted(&key, child.name), settings));
    }
}

/// This section exists only if the file has it, as `canary` does.
pub struct OptionalSection<T>(PhantomData<T>);

impl<T: Keyed + Default> Shape for OptionalSection<T> {
    type Value = Option<T>;

    fn read(section: &mut Option<T>, entry: &Entry) {
        read_section(section.get_or_insert_default(), entry);
    }

    fn list(section: &Option<T>, key: String, settings: &mut Vec<Setting>) {
        if let Some(section) = section {
            Section::list(section, key, settings);
        }
    }
}

pub fn read_section<T: Keyed>(section: &mut T, entry: &Entry) {
    for child in entry.children() {
        match T::KEYS.iter().find(|key| key.name == child.name()) {
            Some(key) => (key.read)(section, &child),
            None if T::OTHER_KEYS.contains(&child.name()) => {}
            None => child.reject(format!("unknown key; {}", keys::advice(child.name(), &names::<T>()))),
        }
    }
}

pub fn settings<T: Keyed>(section: &T) -> Vec<Setting> {
    let mut settings = Vec::new();
    Section::list(section, String::new(), &mut settings);
    settings
}

pub fn names<T: Keyed>() -> Vec<&'static str> {
    T::KEYS.iter().map(|key| key.name).chain(T::OTHER_KEYS.iter().copied()).collect()
}
