//! `rsrun store`: the c10d store on its own.

use std::io::Write;
use std::pin::Pin;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Parser;
use rsrun_proto::job::StoreCaller;
use rsrun_server::{Admission, Gate, Listener, Server};

use crate::os::limits;

/// Runs the c10d store alone, for any TCPStore client. It admits whoever can reach the address.
#[derive(Debug, Parser)]
#[command(name = "rsrun store", bin_name = "rsrun store")]
pub struct StoreOptions {
    /// Where to listen. Port 0 takes a free one, which is printed
    #[arg(long, value_name = "ADDR:PORT")]
    listen: String,
}

struct OpenGate;

impl Gate for OpenGate {
    fn admits(&self, _: StoreCaller) -> Pin<Box<dyn Future<Output = Admission> + Send>> {
        Box::pin(async { Ok(()) })
    }

    fn say(&self, complaint: String) {
        tokio::task::spawn_blocking(move || writeln!(std::io::stderr(), "{complaint}"));
    }
}

pub fn run(options: &StoreOptions) -> Result<i32> {
    limits::raise_open_files();
    crate::os::block_on(async {
        let listen = &options.listen;
        let address = tokio::net::lookup_host(listen).await.ok().and_then(|mut addresses| addresses.next());
        let address = address.with_context(|| format!("--listen {listen} is not ADDR:PORT with a known address"))?;
        let listener = Listener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        eprintln!("rsrun: store on {}", listener.address());
        let _server = Server::new(listener, Arc::new(OpenGate));
        std::future::pending().await
    })
}
