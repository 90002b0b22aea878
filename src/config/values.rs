//! Defines the kinds of value that keys hold: how each is read, what it may be, and how it is shown.

use std::fmt::{Debug, Display};
use std::marker::PhantomData;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use super::entry::Entry;
use super::nearest::nearest;
use super::shape::Scalar;
use super::template::{self, Expander};
use super::units::{parse_percentage, parse_size, show_duration};
use super::{IdleTimeout, MemoryBudget, ToolFilter, launch, secrets};
use crate::model::units::{self, parse_duration};
use crate::sys::http_client::Proxy;

pub const MAX_NAME_LENGTH: usize = 64;
const MAX_COUNT: u32 = 1_000_000;
const MAX_MESSAGE_BYTES: u64 = 2 << 30;
/// A smaller amount of memory is surely a number whose unit was forgotten.
const MIN_MEMORY_BYTES: u64 = 1_000_000;
/// The empty tables alone take a good part of this.
const MIN_HISTORY_BYTES: u64 = 256 << 10;

macro_rules! scalars {
    ($($(#[$doc:meta])* $name:ident($value:ty): $parse:expr, $show:expr;)+) => {$(
        $(#[$doc])*
        pub struct $name;

        impl Scalar for $name {
            type Value = $value;

            fn parse(entry: &Entry) -> Result<$value, String> {
                let parse: fn(&Entry) -> Result<$value, String> = $parse;
                parse(entry)
            }

            fn show(value: &$value) -> String {
                let show: fn(&$value) -> String = $show;
                show(value)
            }
        }
    )+};
}

scalars! {
    Flag(bool): flag, bool::to_string;
    /// Unlike a `Period`, this duration may be zero.
    Wait(Duration): wait, |wait| show_duration(*wait);
    Period(Duration): period, |period| show_duration(*period);
    Idle(IdleTimeout): idle, show_idle;
    Rate(f64): rate, f64::to_string;
    Factor(f64): factor, f64::to_string;
    Memory(u64): memory, |bytes| units::size(*bytes);
    HistorySize(u64): history_size, |bytes| units::size(*bytes);
    MessageSize(usize): message_size, |bytes| units::size(*bytes as u64);
    Budget(MemoryBudget): budget, show_budget;
    Cap(Option<usize>): cap, |cap| cap.map_or("auto".into(), |cap| cap.to_string());
    Address(SocketAddr): address, SocketAddr::to_string;
    GroupName(String): |entry| non_empty(entry.text("a group's name")?).map(str::to_owned), String::clone;
    HostPath(PathBuf): |entry| host_path(entry, entry.text("a path")?), |path| path.display().to_string();
    Folders(Vec<PathBuf>): folders, |folders| format!("{folders:?}");
    Globs(ToolFilter): globs, |filter| format!("{:?}", filter.patterns());
    /// This text is taken as it is, with no variables in it.
    Literal(String): |entry| non_empty(entry.text("a string")?).map(str::to_owned), String::clone;
    /// The variables in this text are expanded when it is used.
    Template(String): template, String::clone;
    Hidden(String): template, |_| secrets::MASK.into();
    Command(String): command, String::clone;
    Arguments(Vec<String>): arguments, |words| format!("{:?}", secrets::mask_arguments(words));
    Location(String): location, |url| secrets::mask_url(url);
    ProxyAddress(String): proxy, |url| secrets::mask_url(url);
    Variable(String): variable, |_| secrets::MASK.into();
    Header(String): header, |_| secrets::MASK.into();
}

pub struct Count<N>(PhantomData<N>);

impl<N: TryFrom<u32> + Debug + Display> Scalar for Count<N> {
    type Value = N;

    fn parse(entry: &Entry) -> Result<N, String> {
        let number = entry.item().as_integer().or_else(|| entry.item().as_str()?.parse().ok());
        let number = number.ok_or_else(|| entry.expected("a whole number"))?;
        let within = u32::try_from(number).ok().filter(|number| (1..=MAX_COUNT).contains(number));
        within.and_then(|number| N::try_from(number).ok()).ok_or(format!("must be from 1 to {MAX_COUNT}, not {number}"))
    }

    fn show(count: &N) -> String {
        count.to_string()
    }
}

pub trait Words: Copy + Debug + PartialEq + 'static {
    const WORDS: &[(&str, Self)];
}

pub struct Choice<W>(PhantomData<W>);

impl<W: Words> Scalar for Choice<W> {
    type Value = W;

    fn parse(entry: &Entry) -> Result<W, String> {
        let words = || W::WORDS.iter().map(|(word, _)| *word);
        let choices = || words().map(|word| format!("{word:?}")).collect::<Vec<_>>().join(" or ");
        let typed = entry.item().as_str().ok_or_else(|| entry.expected(&choices()))?;
        W::WORDS.iter().find(|(word, _)| *word == typed).map(|(_, choice)| *choice).ok_or_else(|| {
            let hint = nearest(typed, words()).map(|meant| format!("; did you mean {meant:?}?"));
            format!("must be {}, not {typed:?}{}", choices(), hint.unwrap_or_default())
        })
    }

    fn show(choice: &W) -> String {
        W::WORDS.iter().filter(|(_, known)| known == choice).map(|(word, _)| *word).collect()
    }
}

pub fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '-' || c == '_'
}

pub fn server_name(name: &str) -> Result<(), String> {
    match (1..=MAX_NAME_LENGTH).contains(&name.len()) && name.chars().all(is_name_character) && !name.starts_with('-') {
        true => Ok(()),
        false => Err(format!("a server's name is 1 to {MAX_NAME_LENGTH} letters, digits, - and _, with no - first")),
    }
}

fn flag(entry: &Entry) -> Result<bool, String> {
    entry.item().as_bool().ok_or_else(|| entry.expected("true or false, without quotes"))
}

fn wait(entry: &Entry) -> Result<Duration, String> {
    parse_duration(entry.text(r#"a duration, such as "30s""#)?)
}

fn period(entry: &Entry) -> Result<Duration, String> {
    Some(wait(entry)?).filter(|period| period.as_millis() > 0).ok_or(r#"must be at least "1ms""#.into())
}

fn idle(entry: &Entry) -> Result<IdleTimeout, String> {
    match entry.item().as_str() {
        Some("auto") => Ok(IdleTimeout::ByScope),
        Some("off") => Ok(IdleTimeout::Off),
        _ => period(entry).map(IdleTimeout::After).map_err(|problem| format!(r#"{problem}, or "off""#)),
    }
}

fn show_idle(idle: &IdleTimeout) -> String {
    match idle {
        IdleTimeout::ByScope => "auto".into(),
        IdleTimeout::Off => "off".into(),
        IdleTimeout::After(period) => show_duration(*period),
    }
}

fn rate(entry: &Entry) -> Result<f64, String> {
    let text = entry.text("a fraction, such as 0.5")?;
    let rate = parse_percentage(text).or(text.parse().ok()).filter(|rate| *rate > 0.0 && *rate <= 1.0);
    rate.ok_or(r#"must be above 0 and at most 1, such as 0.5 or "50%""#.into())
}

fn factor(entry: &Entry) -> Result<f64, String> {
    let factor = entry.text("a number, such as 5")?.parse::<f64>().ok();
    factor.filter(|factor| factor.is_finite() && *factor > 1.0).ok_or("must be a number above 1, such as 5".into())
}

fn size(entry: &Entry) -> Result<u64, String> {
    let bytes = entry.item().as_integer().and_then(|bytes| u64::try_from(bytes).ok());
    bytes.map_or_else(|| parse_size(entry.text(r#"a size, such as "512MiB""#)?), Ok)
}

fn memory(entry: &Entry) -> Result<u64, String> {
    match size(entry)? {
        bytes @ MIN_MEMORY_BYTES.. => Ok(bytes),
        bytes => Err(format!(r#"{bytes} bytes is too little for a server; give a size such as "512MiB""#)),
    }
}

fn history_size(entry: &Entry) -> Result<u64, String> {
    match size(entry)? {
        bytes @ MIN_HISTORY_BYTES.. => Ok(bytes),
        bytes => Err(format!(r#"{bytes} bytes is too little for the history; give at least "256KiB""#)),
    }
}

fn message_size(entry: &Entry) -> Result<usize, String> {
    let bytes = Some(size(entry)?).filter(|bytes| (1..=MAX_MESSAGE_BYTES).contains(bytes));
    let too_large = || format!("must be above zero and at most {}", units::size(MAX_MESSAGE_BYTES));
    bytes.and_then(|bytes| usize::try_from(bytes).ok()).ok_or_else(too_large)
}

fn budget(entry: &Entry) -> Result<MemoryBudget, String> {
    match entry.item().as_str().filter(|text| text.contains('%')) {
        Some(text) => parse_percentage(text).map(MemoryBudget::Share).ok_or("must be above 0% and at most 100%".into()),
        None => memory(entry).map(MemoryBudget::Bytes),
    }
}

fn show_budget(budget: &MemoryBudget) -> String {
    match budget {
        MemoryBudget::Share(share) => format!("{}%", (share * 1e4).round() / 100.0),
        MemoryBudget::Bytes(bytes) => units::size(*bytes),
    }
}

fn cap(entry: &Entry) -> Result<Option<usize>, String> {
    match entry.item().as_str() {
        Some("auto") => Ok(None),
        _ => Count::parse(entry).map(Some).map_err(|problem| format!(r#"{problem}; "auto" fits it to the memory"#)),
    }
}

fn address(entry: &Entry) -> Result<SocketAddr, String> {
    const WANTED: &str = r#"an IP address and a port, such as "127.0.0.1:7433""#;
    let text = entry.text(WANTED)?;
    let local_port = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>();
    let address = local_port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse());
    address.map_err(|_| format!("expected {WANTED}, but found {text:?}"))
}

fn non_empty(text: &str) -> Result<&str, String> {
    if text.trim().is_empty() { Err("cannot be empty; give it a value or remove it".into()) } else { Ok(text) }
}

fn host_path(entry: &Entry, text: &str) -> Result<PathBuf, String> {
    Expander::new(entry.folder()).path(non_empty(text)?)
}

fn folders(entry: &Entry) -> Result<Vec<PathBuf>, String> {
    entry.texts()?.into_iter().map(|text| host_path(entry, text)).collect()
}

fn globs(entry: &Entry) -> Result<ToolFilter, String> {
    ToolFilter::new(entry.texts()?.into_iter().map(str::to_owned).collect()).map_err(|error| error.to_string())
}

fn expandable(text: &str) -> Result<String, String> {
    template::parse(text).map(|_| text.to_owned())
}

fn template(entry: &Entry) -> Result<String, String> {
    expandable(non_empty(entry.text("a string")?)?)
}

fn command(entry: &Entry) -> Result<String, String> {
    match entry.item().is_array() {
        true => Err("this is the program alone, as a string; put its arguments in `args`".into()),
        false => template(entry),
    }
}

fn arguments(entry: &Entry) -> Result<Vec<String>, String> {
    entry.texts()?.into_iter().map(expandable).collect()
}

fn location(entry: &Entry) -> Result<String, String> {
    let url = template(entry)?;
    if url.contains("${") { Ok(url) } else { launch::parse_url(&url).map(|_| url) }
}

fn proxy(entry: &Entry) -> Result<String, String> {
    let proxy = expandable(entry.text(r#"a URL, or "off""#)?)?;
    if proxy.contains("${") { Ok(proxy) } else { Proxy::parse(&proxy).map(|_| proxy) }
}

fn variable(entry: &Entry) -> Result<String, String> {
    match entry.name().is_empty() || entry.name().contains(['=', '\0']) {
        true => Err(r#"this cannot name a variable; write NAME = "value""#.into()),
        false => expandable(entry.text("a string")?),
    }
}

fn header(entry: &Entry) -> Result<String, String> {
    let value = expandable(entry.text("a string")?)?;
    match http::HeaderName::try_from(entry.name()) {
        Ok(_) => launch::check_header_value(&value).map(|()| value),
        Err(_) => Err("a header's name has no spaces or colons".into()),
    }
}
