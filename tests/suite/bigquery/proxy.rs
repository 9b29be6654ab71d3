//! An HTTP proxy in front of BigQuery, which records requests and spoils those that a test picks.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use reqwest::header::{HeaderMap, HeaderName};
use serde_json::{Value, json};

use super::fixture::Service;

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// Null unless it is JSON.
    pub body: Value,
}

impl Request {
    /// Whether it submits a job, or starts the upload for one, of a type such as `load`.
    pub fn submits(&self, kind: &str) -> bool {
        !self.body["configuration"][kind].is_null() && self.body["configuration"]["dryRun"].is_null()
    }
}

pub enum Fate {
    Pass,
    /// Cuts the connection before the request is passed on.
    DropRequest,
    /// Cuts it after.
    DropReply,
    /// Answers in BigQuery's place.
    Answer(u16, Value),
    /// Passes the request on, and then answers with something else.
    Spoil(u16, Value),
    /// Passes on another body.
    Rewrite(Value),
    /// Changes a reply that is JSON.
    Edit(fn(&mut Value)),
}

pub fn error(reason: &str) -> Value {
    json!({ "error": { "message": "injected fault", "errors": [{ "reason": reason }] } })
}

type Rule = Arc<dyn Fn(&Request) -> Fate + Send + Sync>;

#[derive(Clone)]
pub struct HttpProxy {
    pub url: String,
    rule: Arc<Mutex<Rule>>,
    seen: Arc<Mutex<Vec<Request>>>,
}

impl HttpProxy {
    pub fn to(service: &'static Service) -> Self {
        Self::start(Some(service))
    }

    /// With nothing behind it.
    pub fn answering(answer: fn(&Request) -> (u16, Value)) -> Self {
        let proxy = Self::start(None);
        proxy.set(move |request| {
            let (status, body) = answer(request);
            Fate::Answer(status, body)
        });
        proxy
    }

    fn start(service: Option<&'static Service>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let proxy = Self { url, rule: Arc::new(Mutex::new(Arc::new(|_| Fate::Pass))), seen: Arc::default() };
        let shared = proxy.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (proxy, mut client) = (shared.clone(), BufReader::new(client));
                std::thread::spawn(move || while proxy.serve(&mut client, service).is_some() {});
            }
        });
        proxy
    }

    pub fn set(&self, rule: impl Fn(&Request) -> Fate + Send + Sync + 'static) {
        *self.rule.lock().unwrap() = Arc::new(rule);
    }

    /// The requests since the last call.
    pub fn take(&self) -> Vec<Request> {
        std::mem::take(&mut self.seen.lock().unwrap())
    }

    /// `None` ends the connection.
    fn serve(&self, client: &mut BufReader<TcpStream>, service: Option<&Service>) -> Option<()> {
        let mut lines = client.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let [method, path, _] = first.split(' ').collect::<Vec<_>>()[..] else { return None };
        let header =
            |line: String| line.split_once(": ").map(|(k, v)| (k.parse::<HeaderName>().unwrap(), v.parse().unwrap()));
        let mut headers: HeaderMap = lines.filter_map(header).collect();
        assert!(!headers.contains_key("authorization"), "an emulator gets no credentials");
        let mut body = vec![0; headers.get("content-length").map_or(0, |n| n.to_str().unwrap().parse().unwrap())];
        client.read_exact(&mut body).ok()?;
        headers.remove("host");

        let request = Request {
            method: method.into(),
            path: path.into(),
            body: serde_json::from_slice(&body).unwrap_or_default(),
        };
        self.seen.lock().unwrap().push(request.clone());
        let rule = self.rule.lock().unwrap().clone();
        let fate = rule(&request);
        if let Fate::Rewrite(other) = &fate {
            headers.remove("content-length");
            body = other.to_string().into();
        }
        let reply = (!matches!(fate, Fate::DropRequest | Fate::Answer(..)))
            .then(|| service.unwrap().send(method, path, headers, body));
        let (status, headers, body) = match fate {
            Fate::DropRequest | Fate::DropReply => return None,
            Fate::Answer(status, body) | Fate::Spoil(status, body) => {
                (status, HeaderMap::new(), body.to_string().into())
            }
            Fate::Pass | Fate::Rewrite(_) => reply?,
            Fate::Edit(edit) => {
                let (status, headers, body) = reply?;
                let mut json = serde_json::from_slice(&body).unwrap();
                edit(&mut json);
                (status, headers, json.to_string().into())
            }
        };
        let kept = ["location", "range"].into_iter().filter_map(|name| Some((name, headers.get(name)?.to_str().ok()?)));
        let kept: String = kept.map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("HTTP/1.1 {status} \r\ncontent-length: {}\r\n{kept}\r\n", body.len());
        client.get_mut().write_all(&[head.into_bytes(), body].concat()).ok()
    }
}
