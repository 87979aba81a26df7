//! An HTTP server on loopback that stands for a service that hands out credentials.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

pub struct Request {
    /// The method and the path, as in `GET /token`.
    pub line: String,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub form: BTreeMap<String, String>,
}

/// Returns the server's URL. `answer` gives a status, which more header lines may follow, and a body.
pub fn serve(answer: impl Fn(Request) -> (&'static str, String) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let Some(request) = read(&mut BufReader::new(&client)) else { continue };
            let (status, body) = answer(request);
            let head = format!("connection: close\r\ncontent-length: {}", body.len());
            let _ = write!(client, "HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}");
        }
    });
    url
}

fn read(client: &mut impl BufRead) -> Option<Request> {
    let mut lines = client.by_ref().lines().map_while(Result::ok).take_while(|it| !it.is_empty());
    let line = lines.next()?.rsplit_once(' ')?.0.to_owned();
    let header = |line: String| line.split_once(": ").map(|it| (it.0.to_lowercase(), it.1.into()));
    let headers: BTreeMap<String, String> = lines.filter_map(header).collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |it| it.parse().unwrap())];
    Read::read_exact(client, &mut body).ok()?;
    Some(Request { line, headers, form: url::form_urlencoded::parse(&body).into_owned().collect() })
}
