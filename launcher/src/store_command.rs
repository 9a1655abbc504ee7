//! `rsrun store`: the c10d store on its own.

use anyhow::{Context, Result};
use rsrun_server::{Listener, Server};

use crate::cli::StoreOptions;
use crate::process::limits;

pub fn run(options: &StoreOptions) -> Result<i32> {
    limits::raise_open_files();
    crate::block_on(async {
        let listen = &options.listen;
        let address = tokio::net::lookup_host(listen).await.ok().and_then(|mut addresses| addresses.next());
        let address = address.with_context(|| format!("--listen {listen} is not ADDR:PORT with a known address"))?;
        let listener = Listener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        eprintln!("rsrun: store on {}", listener.address());
        let _server = Server::new(listener, None);
        std::future::pending().await
    })
}
