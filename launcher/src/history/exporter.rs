//! `--metrics`: keeps the latest values in a file, or serves them over HTTP.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::config::values::MetricsTarget;
use crate::os::vars::Vars;
use crate::output::OutputSink;
use crate::report::record::JobRecord;
use crate::schedulers;

const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REQUEST_BYTES: u64 = 16 << 10;
/// Each takes a thread. More are turned away, so that no client can use up what the job needs.
const MAX_CLIENTS: usize = 16;

type Latest = Arc<Mutex<Arc<String>>>;

pub struct Exporter {
    latest: Latest,
    /// Wakes the thread that writes the file. The other closes when that has ended.
    writer: Option<(SyncSender<()>, Receiver<()>)>,
}

impl Exporter {
    pub fn start(
        target: &MetricsTarget,
        record: &JobRecord,
        vars: &Vars,
        sink: Arc<dyn OutputSink>,
    ) -> Option<Exporter> {
        let latest = Latest::default();
        let shared = latest.clone();
        match target.clone() {
            MetricsTarget::File(path) => {
                let path = schedulers::with_job_id(path.as_ref(), &record.run_id, vars);
                let (changes, changed) = mpsc::sync_channel(1);
                let (running, ended) = mpsc::channel();
                let keep_current = move || {
                    let current = || shared.lock().unwrap().clone();
                    let errors = changed.into_iter().filter_map(|()| replace(&path, &current()).err());
                    for (_, error) in errors.enumerate().filter(|(count, _)| *count == 0) {
                        sink.say(&format!("rsrun: --metrics cannot write {}: {error:#}", path.display()));
                    }
                    drop(running);
                };
                std::thread::Builder::new().spawn(keep_current).ok()?;
                Some(Exporter { latest, writer: Some((changes, ended)) })
            }
            MetricsTarget::Address(host, port) => {
                let listen = move || match TcpListener::bind((&*host, port)) {
                    Ok(listener) => serve(&listener, &shared),
                    Err(error) => sink.say(&format!("rsrun: --metrics cannot listen on {host}:{port}: {error}")),
                };
                std::thread::Builder::new().spawn(listen).ok()?;
                Some(Exporter { latest, writer: None })
            }
        }
    }

    pub fn publish(&self, text: String) {
        *self.latest.lock().unwrap() = Arc::new(text);
        let _ = self.writer.as_ref().map(|(changes, _)| changes.try_send(()));
    }

    pub fn finish(self) {
        if let Some((changes, ended)) = self.writer {
            drop(changes);
            let _ = ended.recv_timeout(TIMEOUT);
        }
    }
}

/// By renaming, so that a collector never reads half of it. That collector is usually another user's.
fn replace(path: &Path, text: &str) -> Result<()> {
    ensure!(fs::metadata(path).map_or(true, |file| file.is_file()), "it is not a regular file");
    let directory = path.with_file_name(".");
    fs::create_dir_all(directory.components().as_path())?;
    let mut draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o644)).tempfile_in(directory)?;
    draft.write_all(text.as_bytes())?;
    Ok(draft.persist(path).map(drop)?)
}

fn serve(listener: &TcpListener, latest: &Latest) {
    let clients = Arc::new(());
    for client in listener.incoming() {
        match client {
            Ok(client) if Arc::strong_count(&clients) <= MAX_CLIENTS => {
                let latest = latest.clone();
                let place = clients.clone();
                let _ = std::thread::Builder::new().spawn(move || drop((answer(client, &latest), place)));
            }
            Ok(_) => {}
            // Descriptors may be short for a while.
            Err(_) => std::thread::sleep(TIMEOUT),
        }
    }
}

/// Every request gets the metrics.
fn answer(mut client: TcpStream, latest: &Latest) -> std::io::Result<()> {
    client.set_read_timeout(Some(TIMEOUT)).and(client.set_write_timeout(Some(TIMEOUT)))?;
    for line in BufReader::new((&client).take(MAX_REQUEST_BYTES)).lines() {
        if line?.is_empty() {
            break;
        }
    }
    let text = latest.lock().unwrap().clone();
    let headers =
        format!("Content-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\nConnection: close", text.len());
    client.write_all(format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\n{text}").as_bytes())
}
