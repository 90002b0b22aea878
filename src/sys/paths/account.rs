//! The host's accounts and groups.

use std::ffi::CString;

use nix::unistd::{Gid, Group, Uid, User, getgrouplist};

use crate::model::Text;

/// An account's name, or `uid N`. This may ask a directory service, and so may block.
pub fn account(uid: u32) -> Text {
    user(uid).map_or_else(|| format!("uid {uid}"), |user| user.name).into()
}

/// Whether a peer is in a group, given by name or by number. This may block, as [`account`] may.
pub fn in_group(uid: u32, gid: u32, group: &str) -> bool {
    let Some(wanted) = group_id(group) else { return false };
    let memberships = || user(uid).and_then(|user| getgrouplist(&CString::new(user.name).ok()?, user.gid).ok());
    wanted.as_raw() == gid || memberships().is_some_and(|groups| groups.contains(&wanted))
}

fn user(uid: u32) -> Option<User> {
    User::from_uid(Uid::from_raw(uid)).ok().flatten()
}

fn group_id(group: &str) -> Option<Gid> {
    let by_name = Group::from_name(group).ok().flatten().map(|found| found.gid);
    by_name.or_else(|| group.parse().ok().map(Gid::from_raw))
}
