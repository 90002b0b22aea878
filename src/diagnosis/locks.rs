//! Parses `/proc/locks`. The `procfs` crate drops the arrow that tells a waiter from a holder.

use super::sample::Lock;

/// Each held lock has a line, which the lines of its waiters follow with an arrow after the number:
/// `1: -> FLOCK ADVISORY WRITE 723 fd:01:16845 0 EOF`.
pub fn parse(text: &str) -> Vec<Lock> {
    let mut locks = Vec::new();
    for line in text.lines() {
        let words: Vec<_> = line.split_whitespace().skip(1).collect();
        let Some(words) = words.strip_prefix(&["->"]) else {
            locks.extend(parse_lock(&words));
            continue;
        };
        if let Some(waiter) = parse_lock(words)
            && let Some(held) = locks.last_mut().filter(|held| held.inode == waiter.inode)
        {
            held.waiters.push(waiter.holder);
        }
    }
    locks
}

fn parse_lock(words: &[&str]) -> Option<Lock> {
    let ["FLOCK" | "POSIX" | "OFDLCK", _, access, pid, file, ..] = words else { return None };
    let mut file = file.split(':');
    let major = u32::from_str_radix(file.next()?, 16).ok()?;
    let minor = u32::from_str_radix(file.next()?, 16).ok()?;
    Some(Lock {
        device: rustix::fs::makedev(major, minor),
        inode: file.next()?.parse().ok()?,
        is_exclusive: *access == "WRITE",
        holder: pid.parse().ok().filter(|pid| *pid > 0),
        ..Lock::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiters_belong_to_the_lock_above_them_at_any_depth() {
        let locks = parse(
            "1: FLOCK  ADVISORY  WRITE 70 fd:01:500 0 EOF\n\
             1: -> FLOCK  ADVISORY  WRITE 71 fd:01:500 0 EOF\n\
             1:  -> FLOCK  ADVISORY  READ 72 fd:01:500 0 EOF\n\
             2: LEASE  ACTIVE    READ 73 fd:01:501 0 EOF\n\
             2: -> POSIX  ADVISORY  WRITE 74 fd:01:501 0 EOF\n\
             3: OFDLCK ADVISORY  READ -1 00:1a:502 0 EOF\n\
             3: -> OFDLCK ADVISORY  WRITE -1 00:1a:502 0 EOF\n\
             4: POSIX  ADVISORY  WRITE 75 <none>:0 0 EOF\n",
        );
        let seen: Vec<_> =
            locks.iter().map(|lock| (lock.inode, lock.is_exclusive, lock.holder, lock.waiters.as_slice())).collect();
        assert_eq!(seen, [(500, true, Some(70), &[Some(71), Some(72)][..]), (502, false, None, &[None])]);
        assert_eq!(locks[0].device, rustix::fs::makedev(253, 1));
    }
}
