//! `vramscope serve`: Prometheus metrics.

mod http;

use std::{
    io::{self, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs},
    process::ExitCode,
    sync::{Arc, Mutex},
    thread,
};

use anyhow::Context;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};

use super::{NO_THREAD, filters::Filters};
use crate::{
    collector::live::Live,
    history::History,
    model::{record::Record, units::Time},
    os::lock::lock,
    report,
};

/// After a longer silence nobody is scraping, and old spikes are no longer recent.
const LONGEST_INTERVAL: Time = Time::seconds(15 * 60);
/// A sample is written a little after its time.
const LAG: Time = Time::seconds(1);

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen; 0.0.0.0:9835 lets other machines in
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9835", value_parser = address)]
    listen: SocketAddr,
    /// The shortest stretch that a recent peak covers; set it to the scrape interval
    #[arg(long, value_name = "TIME", default_value = "60s")]
    window: Time,
    #[command(flatten)]
    filters: Filters,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let on_loopback = text.trim_start_matches(':').parse().ok().map(|port| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .or_else(|| text.to_socket_addrs().ok()?.next())
        .ok_or_else(|| "it is not an address; write it like 127.0.0.1:9835".into())
}

#[derive(Default)]
struct State {
    history: History,
    scraped: Option<Time>,
}

impl State {
    /// A server runs for months, so it keeps no process that no scrape can ask about.
    fn take_in(&mut self, records: Vec<Record>, window: Time) {
        let history = &mut self.history;
        for record in records {
            history.apply(record);
        }
        let oldest = history.now - window.max(LONGEST_INTERVAL) - LAG;
        history.processes.retain(|_, past| past.alive_at(oldest));
        history.age();
    }

    /// Recent peaks cover the window, so that several scrapers see the same, or back to the last scrape if longer.
    fn scrape(&mut self, window: Time) -> String {
        let now = self.history.now;
        let scraped = self.scraped.replace(now).filter(|&scraped| now - scraped <= LONGEST_INTERVAL);
        let since = (now - window).min(scraped.unwrap_or(now)) - LAG;
        report::metrics(&self.history, since)
    }
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let listener = TcpListener::bind(args.listen).map_err(|error| {
        anyhow::anyhow!("cannot listen on {}: {error}; choose another address with --listen", args.listen)
    })?;
    // As a container's first process it would otherwise ignore them.
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let state = Arc::new(Mutex::new(State::default()));
    let fed = Arc::clone(&state);
    let window = args.window;
    let _live = Live::start(args.filters.checked()?, args.filters.interval, move |records| {
        lock(&fed).take_in(records, window);
    })?;
    let _ = writeln!(io::stderr(), "vramscope: serving http://{}/metrics", listener.local_addr()?);

    let waiting = signals.handle();
    let server = thread::Builder::new().spawn(move || {
        let outcome = http::serve(listener, move || lock(&state).scrape(window));
        waiting.close();
        outcome
    });
    let server = server.context(NO_THREAD)?;
    if signals.forever().next().is_none() {
        server.join().ok().context("the server stopped")?.context("cannot serve")?;
    }
    Ok(ExitCode::SUCCESS)
}
