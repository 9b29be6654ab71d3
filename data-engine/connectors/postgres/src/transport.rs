//! The stream under the driver. Postgres sends each COPY row as a message of its own, and the driver's work
//! for a message costs as much as decoding the row. So this joins neighbouring rows into one message.
//!
//! The driver's only hook on its stream is the TLS connector, which it calls at once when told to negotiate
//! directly. That is why asking the server for TLS happens here too.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio_postgres::Socket;
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::{ChannelBinding, MakeTlsConnect, TlsConnect, TlsStream};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::either::Either;

const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
const COPY_DATA: u8 = b'd';
/// A tag, and a length that counts itself.
const HEADER_BYTES: usize = 5;
const BUFFER_BYTES: usize = 128 << 10;

type Encrypted = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream;
type Failure = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone)]
pub struct Connector {
    pub tls: MakeRustlsConnect,
    pub mode: SslMode,
    /// Whether the URL itself asks to start TLS without asking first.
    pub direct: bool,
    pub host: String,
}

impl MakeTlsConnect<Socket> for Connector {
    type Stream = Joined<Either<Socket, Encrypted>>;
    type TlsConnect = Self;
    type Error = Failure;

    fn make_tls_connect(&mut self, host: &str) -> Result<Self, Failure> {
        Ok(Self { host: host.to_owned(), ..self.clone() })
    }
}

impl TlsConnect<Socket> for Connector {
    type Stream = Joined<Either<Socket, Encrypted>>;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Self::Stream, Failure>>;

    fn connect(mut self, mut socket: Socket) -> Self::Future {
        Box::pin(async move {
            let encrypts = self.mode != SslMode::Disable
                && (self.direct || {
                    socket.write_all(&SSL_REQUEST).await?;
                    socket.read_u8().await? == b'S'
                });
            Ok(Joined::new(match (encrypts, self.mode) {
                (true, _) => {
                    let tls = MakeTlsConnect::<Socket>::make_tls_connect(&mut self.tls, &self.host)?;
                    Either::Right(tls.connect(socket).await?)
                }
                (false, SslMode::Require) => return Err("the server does not offer TLS".into()),
                (false, _) => Either::Left(socket),
            }))
        })
    }
}

impl TlsStream for Joined<Either<Socket, Encrypted>> {
    fn channel_binding(&self) -> ChannelBinding {
        match &self.stream {
            Either::Left(_) => ChannelBinding::none(),
            Either::Right(encrypted) => encrypted.channel_binding(),
        }
    }
}

/// Passes a server's messages on, with runs of COPY data joined.
pub struct Joined<S> {
    stream: S,
    buffer: Box<[u8]>,
    unread: std::ops::Range<usize>,
    /// What is left of a message that is being passed on as it is.
    passing: usize,
}

/// The tag and whole size of the message that `bytes` starts with.
fn header(bytes: &[u8]) -> Option<(u8, usize)> {
    let [tag, length @ ..] = *bytes.first_chunk::<HEADER_BYTES>()?;
    Some((tag, (u32::from_be_bytes(length) as usize + 1).max(HEADER_BYTES)))
}

impl<S> Joined<S> {
    fn new(stream: S) -> Self {
        Self { stream, buffer: vec![0; BUFFER_BYTES].into(), unread: 0..0, passing: 0 }
    }

    /// Writes the whole COPY messages that come next and fit, as one. Says whether there were any.
    fn join(&mut self, out: &mut ReadBuf) -> bool {
        let (start, mut rest) = (out.filled().len(), &self.buffer[self.unread.clone()]);
        while let Some((COPY_DATA, size)) = header(rest)
            && size <= rest.len().min(out.remaining())
        {
            out.put_slice(&rest[if out.filled().len() == start { 0 } else { HEADER_BYTES }..size]);
            rest = &rest[size..];
        }
        self.unread.start = self.unread.end - rest.len();
        let [_tag, joined @ ..] = &mut out.filled_mut()[start..] else { return false };
        let length = joined.len() as u32;
        joined[..4].copy_from_slice(&length.to_be_bytes());
        true
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Joined<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = &mut *self;
        while this.unread.len() < if this.passing > 0 { 1 } else { HEADER_BYTES } {
            this.buffer.copy_within(this.unread.clone(), 0);
            this.unread = 0..this.unread.len();
            let mut free = ReadBuf::new(&mut this.buffer[this.unread.end..]);
            ready!(Pin::new(&mut this.stream).poll_read(cx, &mut free))?;
            if free.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            this.unread.end += free.filled().len();
        }
        while this.passing > 0 || !this.join(out) {
            if this.passing == 0 {
                let Some((_, size)) = header(&this.buffer[this.unread.clone()]) else { break };
                this.passing = size;
            }
            let count = this.passing.min(this.unread.len()).min(out.remaining());
            if count == 0 {
                break;
            }
            out.put_slice(&this.buffer[this.unread.start..][..count]);
            this.unread.start += count;
            this.passing -= count;
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Joined<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The messages, with neighbouring COPY data run together, and how many there were.
    fn content(mut bytes: &[u8]) -> (Vec<(u8, Vec<u8>)>, usize) {
        let (mut messages, mut count) = (Vec::<(u8, Vec<u8>)>::new(), 0);
        while let Some((tag, size)) = header(bytes) {
            match messages.last_mut() {
                Some((COPY_DATA, data)) if tag == COPY_DATA => data.extend(&bytes[HEADER_BYTES..size]),
                _ => messages.push((tag, bytes[HEADER_BYTES..size].to_vec())),
            }
            (bytes, count) = (&bytes[size..], count + 1);
        }
        assert!(bytes.is_empty());
        (messages, count)
    }

    #[tokio::test]
    async fn joining_changes_no_content_however_the_stream_is_cut() {
        let mut joined_any = false;
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut sent = Vec::new();
            for i in 0..200 {
                let length = if i == 100 { BUFFER_BYTES + 9 } else { random.usize(0..60) };
                sent.push(if random.u8(0..8) == 0 { b'N' } else { COPY_DATA });
                sent.extend((length as u32 + 4).to_be_bytes());
                sent.extend((0..length).map(|_| random.u8(b'c'..=b'e')));
            }
            let (mut server, client) = tokio::io::duplex([3, 64, 1 << 20][seed as usize % 3]);
            let expected = content(&sent);
            tokio::spawn(async move { server.write_all(&sent).await });

            let (mut stream, mut received, mut piece) = (Joined::new(client), Vec::new(), [0; 2000]);
            while let count @ 1.. = stream.read(&mut piece[..[1, 7, 2000][random.usize(0..3)]]).await.unwrap() {
                received.extend(&piece[..count]);
            }
            let (messages, count) = content(&received);
            assert!(messages == expected.0, "seed {seed}");
            joined_any |= count < expected.1 / 2;
        }
        assert!(joined_any);
    }
}
