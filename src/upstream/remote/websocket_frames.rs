//! A WebSocket's frames, moved in slices.
//!
//! tungstenite reads and writes their headers. Its own stream is not used, since that gives a message only once it is
//! whole, copies it, and keeps a buffer of its size.

use std::io::{self, Cursor};

use reqwest::Upgraded;
use smallvec::SmallVec;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Control, Data, OpCode};

use super::slices::before_slice;
use crate::upstream::channel::Limit;
use crate::wire::{Frame, FrameCollector, LARGE_BYTES, Payload};

const MAX_HEADER_BYTES: usize = 14;
const MAX_CONTROL_BYTES: u64 = 125;

pub enum Packet {
    Message(Frame),
    Control(Control, Vec<u8>),
}

pub struct Reader {
    socket: BufReader<ReadHalf<Upgraded>>,
    message: FrameCollector,
    limit: Limit,
    /// A message has begun, and its last frame has not come.
    is_within_message: bool,
}

pub struct Writer {
    socket: WriteHalf<Upgraded>,
    is_within_frame: bool,
}

pub fn split(socket: Upgraded, limit: &Limit) -> (Reader, Writer) {
    let (reading, writing) = tokio::io::split(socket);
    let reader = Reader {
        socket: BufReader::with_capacity(LARGE_BYTES, reading),
        message: FrameCollector::new(limit.get()),
        limit: limit.clone(),
        is_within_message: false,
    };
    (reader, Writer { socket: writing, is_within_frame: false })
}

impl Reader {
    pub async fn next(&mut self) -> io::Result<Packet> {
        loop {
            let (header, length) = self.read_header().await?;
            let is_plain = header.mask.is_none() && !(header.rsv1 || header.rsv2 || header.rsv3);
            match header.opcode {
                OpCode::Control(kind) if is_plain && header.is_final && length <= MAX_CONTROL_BYTES => {
                    let mut content = vec![0; length as usize];
                    self.socket.read_exact(&mut content).await?;
                    return Ok(Packet::Control(kind, content));
                }
                OpCode::Data(kind) if is_plain && (kind == Data::Continue) == self.is_within_message => {
                    self.read_data(length).await?;
                    self.is_within_message = !header.is_final;
                    if header.is_final {
                        return Ok(Packet::Message(self.message.take()));
                    }
                }
                _ => return Err(io::Error::other("the server sent a frame that the protocol forbids")),
            }
        }
    }

    async fn read_header(&mut self) -> io::Result<(FrameHeader, u64)> {
        let mut bytes = SmallVec::<[u8; MAX_HEADER_BYTES]>::new();
        loop {
            bytes.push(self.socket.read_u8().await?);
            if let Some(header) = FrameHeader::parse(&mut Cursor::new(&bytes[..])).map_err(io::Error::other)? {
                return Ok(header);
            }
        }
    }

    async fn read_data(&mut self, mut left: u64) -> io::Result<()> {
        self.message.set_limit(self.limit.get());
        while left > 0 {
            before_slice(&mut self.message).await;
            let buffered = self.socket.fill_buf().await?;
            let count = buffered.len().min(left.try_into().unwrap_or(usize::MAX));
            if count == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.message.push(&buffered[..count]);
            self.socket.consume(count);
            left -= count as u64;
        }
        Ok(())
    }
}

impl Writer {
    pub async fn send(&mut self, opcode: OpCode, content: Payload) -> io::Result<()> {
        let mask = getrandom::u32().map_err(|error| io::Error::other(error.to_string()))?.to_ne_bytes();
        let header = FrameHeader { opcode, mask: Some(mask), ..FrameHeader::default() };
        let mut masked = Vec::with_capacity(MAX_HEADER_BYTES + content.len().min(LARGE_BYTES));
        header.format(content.len() as u64, &mut masked).map_err(io::Error::other)?;
        let mut mask = mask.into_iter().cycle();
        self.is_within_frame = true;
        for piece in content.pieces() {
            for slice in piece.chunks(LARGE_BYTES) {
                masked.extend(slice.iter().zip(&mut mask).map(|(byte, mask)| byte ^ mask));
                if masked.len() >= LARGE_BYTES {
                    self.socket.write_all(&masked).await?;
                    masked.clear();
                    tokio::task::yield_now().await;
                }
            }
        }
        self.socket.write_all(&masked).await?;
        self.is_within_frame = false;
        self.socket.flush().await
    }

    /// Says goodbye, unless a frame is half written.
    pub async fn close(mut self) -> io::Result<()> {
        if !self.is_within_frame {
            self.send(OpCode::Control(Control::Close), Payload::default()).await?;
        }
        self.socket.shutdown().await
    }
}
