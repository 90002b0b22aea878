//! Asks the kernel about a tree's TCP sockets through sock_diag(7), which alone says when each last sent and received.
//!
//! The offsets are those of `linux/netlink.h`, `linux/inet_diag.h` and `linux/tcp.h`, whose structs only ever grow.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use foldhash::HashMap;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with};

use super::sample::Connection;
use crate::model::Moment;
use crate::sys::clock;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
const HEADER_BYTES: usize = 16;
const REQUEST_BYTES: usize = HEADER_BYTES + 56;
const INET_DIAG_MSG_BYTES: usize = 72;
/// The kernel never puts more than this in one datagram of a dump.
const DATAGRAM_BYTES: usize = 32 << 10;

const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;
/// A client that has closed its half of the connection may still be waiting for the reply.
const FIN_WAIT2: u8 = 5;
const LISTEN: u8 = 10;
const WANTED_STATES: u32 = 1 << ESTABLISHED | 1 << SYN_SENT | 1 << FIN_WAIT2 | 1 << LISTEN;

struct Socket {
    is_listening: bool,
    local_port: u16,
    connection: Connection,
}

/// Lists the connections that these sockets' owners have made. Those that they accepted are left out, since a server
/// that has sent a reply is waiting for nothing.
pub fn connections(owners: &HashMap<u64, i32>) -> io::Result<Vec<Connection>> {
    if owners.is_empty() {
        return Ok(Vec::new());
    }
    let mut sockets = dump(libc::AF_INET as u8, owners)?;
    // A kernel without IPv6 refuses this.
    sockets.extend(dump(libc::AF_INET6 as u8, owners).unwrap_or_default());
    let ports: Vec<_> = sockets.iter().filter(|socket| socket.is_listening).map(|socket| socket.local_port).collect();
    sockets.retain(|socket| !ports.contains(&socket.local_port));
    Ok(sockets.into_iter().map(|socket| socket.connection).collect())
}

fn dump(family: u8, owners: &HashMap<u64, i32>) -> io::Result<Vec<Socket>> {
    let kernel =
        socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG))?;
    send(&kernel, &request(family), SendFlags::empty())?;
    let mut datagram = vec![0; DATAGRAM_BYTES];
    let mut sockets = Vec::new();
    loop {
        // The kernel prepares each datagram before the previous call returns, so there is never anything to wait for.
        let (length, _) = recv(&kernel, &mut datagram[..], RecvFlags::DONTWAIT)?;
        let now = clock::now();
        let mut rest = datagram.get(..length).unwrap_or_default();
        while !rest.is_empty() {
            let (kind, body) = next_message(&mut rest).ok_or(io::ErrorKind::InvalidData)?;
            if kind != SOCK_DIAG_BY_FAMILY {
                // Both the end of a dump and an error carry a status.
                return match field(body, 0).map_or(0, i32::from_ne_bytes) {
                    0 => Ok(sockets),
                    status => Err(io::Error::from_raw_os_error(status.saturating_neg())),
                };
            }
            sockets.extend(parse_socket(body, owners, now));
        }
    }
}

/// Builds an `nlmsghdr` and an `inet_diag_req_v2`.
fn request(family: u8) -> Vec<u8> {
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    let mut request = Vec::with_capacity(REQUEST_BYTES);
    request.extend((REQUEST_BYTES as u32).to_ne_bytes());
    request.extend(SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    request.extend(flags.to_ne_bytes());
    request.resize(HEADER_BYTES, 0);
    request.extend([family, libc::IPPROTO_TCP as u8, 1 << (INET_DIAG_INFO - 1), 0]);
    request.extend(WANTED_STATES.to_ne_bytes());
    request.resize(REQUEST_BYTES, 0);
    request
}

/// Takes one message from the front of a datagram, and gives its kind and its body.
fn next_message<'a>(rest: &mut &'a [u8]) -> Option<(u16, &'a [u8])> {
    let length = u32::from_ne_bytes(field(rest, 0)?) as usize;
    let message = (u16::from_ne_bytes(field(rest, 4)?), rest.get(HEADER_BYTES..length)?);
    *rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
    Some(message)
}

/// Reads an `inet_diag_msg` and the `tcp_info` after it, if the socket is one of the tree's.
fn parse_socket(message: &[u8], owners: &HashMap<u64, i32>, now: Moment) -> Option<Socket> {
    let inode = u64::from(u32::from_ne_bytes(field(message, 68)?));
    let pid = *owners.get(&inode)?;
    let [family, state, _timer, retransmits] = field(message, 0)?;
    let peer = match i32::from(family) {
        libc::AF_INET => IpAddr::from(field::<4>(message, 24)?),
        _ => IpAddr::from(field::<16>(message, 24)?).to_canonical(),
    };
    let info = attribute(message.get(INET_DIAG_MSG_BYTES..)?, INET_DIAG_INFO)?;
    let moment = |offset| Some(now - Duration::from_millis(u32::from_ne_bytes(field(info, offset)?).into()));
    let connection = Connection {
        pid,
        inode,
        peer: SocketAddr::new(peer, u16::from_be_bytes(field(message, 6)?)),
        is_connecting: state == SYN_SENT,
        is_retransmitting: retransmits > 0,
        last_sent: moment(44)?,
        last_received: moment(52)?,
        last_acknowledged: moment(56)?,
        bytes_acknowledged: u64::from_ne_bytes(field(info, 120)?),
        bytes_received: u64::from_ne_bytes(field(info, 128)?),
        has_sent: u32::from_ne_bytes(field(info, 156)?) > 0,
    };
    Some(Socket { is_listening: state == LISTEN, local_port: u16::from_be_bytes(field(message, 4)?), connection })
}

fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let length = usize::from(u16::from_ne_bytes(field(attributes, 0)?));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes(field(attributes, 2)?) == wanted {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::{AsFd, BorrowedFd};

    use super::*;

    #[test]
    fn the_kernel_tells_of_a_connection_that_was_made_and_not_of_one_that_was_accepted() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut accepted, _) = listener.accept().unwrap();
        let inode = |socket: BorrowedFd| rustix::fs::fstat(socket).unwrap().st_ino;
        let owners = [listener.as_fd(), client.as_fd(), accepted.as_fd()].map(|socket| (inode(socket), 7));
        let only_connection = || {
            let [connection] = connections(&owners.into_iter().collect()).unwrap().try_into().unwrap();
            connection
        };
        let fresh = only_connection();
        assert_eq!((fresh.pid, fresh.peer), (7, listener.local_addr().unwrap()));
        assert!(!fresh.has_sent && !fresh.is_connecting);

        accepted.write_all(b"hello").unwrap();
        client.read_exact(&mut [0; 5]).unwrap();
        std::thread::sleep(Duration::from_millis(30));
        client.write_all(b"query").unwrap();
        let used = only_connection();
        assert!(used.has_sent && used.last_sent > used.last_received, "{used:?}");
        assert_eq!(used.bytes_received, 5);
    }
}
