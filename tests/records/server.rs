//! A `vramscope serve` on a free loopback port, and a client for it.
#![allow(dead_code, reason = "each test program uses a part")]

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::Stdio,
    time::Duration,
};

use crate::support::{Job, Sandbox, wait_for};

pub struct Server {
    pub job: Job,
    pub address: String,
}

impl Server {
    pub fn start(sandbox: &Sandbox, args: &[&str]) -> Self {
        let mut job = Job::start(sandbox.vramscope(&["serve", "--listen", "0"]).args(args).stderr(Stdio::piped()));
        let mut line = String::new();
        BufReader::new(job.0.stderr.take().unwrap()).read_line(&mut line).unwrap();
        let address = line.strip_prefix("vramscope: serving http://").and_then(|rest| rest.strip_suffix("/metrics\n"));
        Self { job, address: address.unwrap_or_else(|| panic!("it said {line:?}")).into() }
    }

    pub fn scrape(&self) -> String {
        let response = ask(&self.address, b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n");
        assert!(response.starts_with("HTTP/1.1 200 OK\r\nContent-Type: text/plain; version=0.0.4"), "{response}");
        response.split_once("\r\n\r\n").unwrap().1.into()
    }

    pub fn scrape_until(&self, text: &str) -> String {
        wait_for(text, || Some(self.scrape()).filter(|metrics| metrics.contains(text)))
    }
}

pub fn ask(address: &str, request: &[u8]) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
    stream.write_all(request).and_then(|()| stream.read_to_string(&mut response)).unwrap();
    response
}

/// The sum of a metric's series that have all these labels, or `None` if there is none.
pub fn sum(metrics: &str, name: &str, labels: &[&str]) -> Option<u64> {
    let series = metrics.lines().filter(|line| line.starts_with(&format!("vramscope_{name}{{")));
    let chosen = series.filter(|line| labels.iter().all(|label| line.contains(label)));
    chosen.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).reduce(|a, b| a + b)
}
