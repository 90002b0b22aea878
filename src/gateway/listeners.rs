//! The sockets on which agents arrive, kept in step with the config.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::task::{Context, Poll};

use futures_util::future::Either;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};

use super::saved::{SavedAddress, SavedListener};
use crate::config;
use crate::sys::descriptors::Descriptors;
use crate::sys::paths::{self, SocketFile};

/// The kernel's queue must hold all who arrive during an upgrade, though the kernel may allow less than this.
const BACKLOG: u32 = 4096;

#[derive(Clone, Debug, PartialEq)]
enum Address {
    Tcp(SocketAddr),
    /// Anyone may open a shared socket. Their credentials are checked afterwards, so that a refusal can say why.
    Unix {
        path: PathBuf,
        shared: bool,
    },
}

impl Address {
    fn save(&self) -> SavedAddress {
        match self.clone() {
            Self::Tcp(address) => SavedAddress::Tcp(address),
            Self::Unix { path, shared } => SavedAddress::Unix { path, shared },
        }
    }

    fn restore(saved: SavedAddress) -> Self {
        match saved {
            SavedAddress::Tcp(address) => Self::Tcp(address),
            SavedAddress::Unix { path, shared } => Self::Unix { path, shared },
        }
    }

    fn clashes_with(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tcp(one), Self::Tcp(other)) => one.port() == other.port(),
            (Self::Unix { path: one, .. }, Self::Unix { path: other, .. }) => one == other,
            _ => false,
        }
    }

    fn bind(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Unix { path, shared } => Ok(paths::bind(path, if *shared { 0o666 } else { 0o600 })?.into()),
            Self::Tcp(address) => bind_tcp(*address).map_err(|error| {
                io::Error::new(error.kind(), format!("cannot listen on {address}: {error}; change [gateway] listen"))
            }),
        }
    }
}

fn bind_tcp(address: SocketAddr) -> io::Result<OwnedFd> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Accepted sockets inherit these.
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    socket.bind(address)?;
    Ok(socket.listen(BACKLOG)?.into_std()?.into())
}

pub enum Accepted {
    /// `exposed` is set if other hosts can reach the address that the connection came to.
    Http {
        socket: TcpStream,
        exposed: bool,
    },
    Socket(UnixStream),
}

struct Listener {
    address: Address,
    socket: Either<TcpListener, UnixListener>,
    file: Option<SocketFile>,
}

impl Listener {
    fn bind(address: &Address) -> io::Result<Self> {
        Self::new(address.clone(), address.bind()?)
    }

    fn new(address: Address, socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        let socket = match address {
            Address::Tcp(_) => Either::Left(TcpListener::from_std(socket.into())?),
            Address::Unix { .. } => Either::Right(UnixListener::from_std(socket.into())?),
        };
        let file = if let Address::Unix { path, .. } = &address { Some(SocketFile::at(path)) } else { None };
        Ok(Self { address, socket, file })
    }

    fn poll_accept(&self, cx: &mut Context) -> Poll<io::Result<Accepted>> {
        let exposed = matches!(self.address, Address::Tcp(address) if !address.ip().to_canonical().is_loopback());
        match &self.socket {
            Either::Left(tcp) => tcp.poll_accept(cx).map_ok(|(socket, _)| Accepted::Http { socket, exposed }),
            Either::Right(unix) => unix.poll_accept(cx).map_ok(|(socket, _)| Accepted::Socket(socket)),
        }
    }

    fn save(&self, descriptors: &mut Descriptors) -> io::Result<SavedListener> {
        let socket = match &self.socket {
            Either::Left(tcp) => descriptors.keep(tcp)?,
            Either::Right(unix) => descriptors.keep(unix)?,
        };
        Ok(SavedListener { address: self.address.save(), socket })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.file.iter().for_each(SocketFile::remove);
    }
}

pub struct Listeners {
    own_socket: PathBuf,
    open: Vec<Listener>,
}

impl Listeners {
    pub fn new(own_socket: PathBuf) -> Self {
        Self { own_socket, open: Vec::new() }
    }

    /// Listens on the addresses of this config. If any of them fails, the old addresses stay in use.
    pub fn configure(&mut self, config: &config::Gateway) -> io::Result<()> {
        let named = config.socket.clone().filter(|path| *path != self.own_socket);
        let mut wanted = Vec::from_iter(config.listen.map(Address::Tcp));
        wanted.extend(named.map(|path| Address::Unix { path, shared: config.users.is_some() }));
        wanted.push(Address::Unix { path: self.own_socket.clone(), shared: false });

        let is_open = |address: &&Address| self.open.iter().any(|listener| listener.address == **address);
        let missing: Vec<_> = wanted.iter().filter(|address| !is_open(address)).collect();
        let is_in_the_way = |old: &mut Listener| missing.iter().any(|new| new.clashes_with(&old.address));
        let closed: Vec<_> = self.open.extract_if(.., is_in_the_way).map(|old| old.address.clone()).collect();
        match missing.into_iter().map(Listener::bind).collect::<io::Result<Vec<_>>>() {
            Ok(opened) => {
                log::debug!("the gateway listens on {wanted:?}");
                self.open.retain(|listener| wanted.contains(&listener.address));
                self.open.extend(opened);
                Ok(())
            }
            Err(error) => {
                self.open.extend(closed.iter().flat_map(Listener::bind));
                Err(error)
            }
        }
    }

    pub fn poll_accept(&mut self, cx: &mut Context) -> Poll<io::Result<Accepted>> {
        for index in 0..self.open.len() {
            if let Poll::Ready(accepted) = self.open[index].poll_accept(cx) {
                // This listener moves to the back, so that a flood on one does not starve the others.
                self.open[index..].rotate_left(1);
                return Poll::Ready(accepted);
            }
        }
        Poll::Pending
    }

    pub fn files(&self) -> Vec<SocketFile> {
        self.open.iter().filter_map(|listener| listener.file.clone()).collect()
    }

    /// Listens again wherever a socket's file has gone, and gives the outcome for each.
    pub fn mend(&mut self) -> Vec<io::Result<PathBuf>> {
        let mend = |listener: &mut Listener| {
            let lost = listener.file.clone().filter(|file| !file.is_in_place())?;
            Some(Listener::bind(&listener.address).map(|new| *listener = new).map(|()| lost.path))
        };
        self.open.iter_mut().filter_map(mend).collect()
    }

    pub fn close(&mut self) {
        self.open.clear();
    }

    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<Vec<SavedListener>> {
        self.open.iter().map(|listener| listener.save(descriptors)).collect()
    }

    pub fn restore(&mut self, saved: Vec<SavedListener>, descriptors: &mut Descriptors) -> io::Result<()> {
        for SavedListener { address, socket } in saved {
            self.open.push(Listener::new(Address::restore(address), descriptors.take(socket)?)?);
        }
        Ok(())
    }
}
