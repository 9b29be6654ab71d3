use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use super::Postgres;

/// Passes traffic to the test server until a number of bytes has gone by, and then cuts every connection.
pub struct Proxy {
    pub port: u16,
    allowance: Arc<AtomicI64>,
}

impl Proxy {
    pub fn start() -> Self {
        Self::to(Postgres::port())
    }

    pub fn to(port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), allowance: Arc::new(i64::MAX.into()) };
        let allowance = proxy.allowance.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
                for (from, to) in [(&client, &server), (&server, &client)] {
                    from.set_nodelay(true).unwrap();
                    let (from, to, allowance) = (from.try_clone().unwrap(), to.try_clone().unwrap(), allowance.clone());
                    std::thread::spawn(move || relay(from, to, &allowance));
                }
            }
        });
        proxy
    }

    /// Sets the allowance, and returns what was left of the last one.
    pub fn allow(&self, bytes: i64) -> i64 {
        self.allowance.swap(bytes, Ordering::SeqCst)
    }

    /// Sets the allowance if the last one is used up, and says whether it was.
    pub fn renew(&self, bytes: i64) -> bool {
        self.allowance.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |left| (left < 0).then_some(bytes)).is_ok()
    }
}

fn relay(mut from: TcpStream, mut to: TcpStream, allowance: &AtomicI64) {
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        if allowance.fetch_sub(count as i64, Ordering::SeqCst) < count as i64 || to.write_all(&buffer[..count]).is_err()
        {
            break;
        }
    }
    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
}
