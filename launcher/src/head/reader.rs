//! Reads what agents send. Output goes straight to the screen, and the rest to the head's event loop.

use std::io::BufRead;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio::sync::mpsc::UnboundedSender;

use crate::agent::uplink::frames::{FrameDecoder, UplinkLine};
use crate::agent::uplink::protocol::{HEARTBEAT, ToHead};
use crate::output::screen::Screen;
use crate::output::{OutputSink, StandardStream};

/// Agents hold back long before this, unless there are very many.
const MAX_BACKLOG_BYTES: usize = 256 << 20;

pub enum ReaderEvent {
    From(u32, ToHead),
    /// The connection to these nodes has ended, or could not be made.
    Closed(Range<u32>, String),
    /// The binary could not be sent to the nodes that wait for it.
    NotSent(anyhow::Error),
    Stdin(Vec<u8>),
    ReaderLeft(StandardStream),
    Full(StandardStream, bool),
}

#[derive(Clone)]
pub struct AgentReader {
    pub screen: Arc<Screen>,
    pub events: UnboundedSender<ReaderEvent>,
    /// For each node, whether anything has come since the last beat.
    pub heard: Arc<[AtomicBool]>,
    /// For each stream, whether the agents have been told to hold back.
    is_full: Arc<[AtomicBool; 2]>,
    last_message: Arc<Mutex<Option<(u32, String)>>>,
}

impl AgentReader {
    pub fn new(screen: Arc<Screen>, events: UnboundedSender<ReaderEvent>, nodes: u32) -> AgentReader {
        let heard = (0..nodes).map(|_| AtomicBool::new(false)).collect();
        AgentReader { screen, events, heard, is_full: Arc::default(), last_message: Arc::default() }
    }

    /// Shows output, and passes the other messages on.
    pub fn read(&self, output: impl BufRead) {
        let mut decoder = FrameDecoder::default();
        for line in output.split(b'\n').map_while(Result::ok) {
            let read = decoder.read(&line);
            if let UplinkLine::Part(node) | UplinkLine::Message(node, _) = read {
                let Some(heard) = self.heard.get(node as usize) else { continue };
                heard.store(true, Relaxed);
            }
            match read {
                UplinkLine::Part(_) => {}
                UplinkLine::Foreign => self.screen.say(&String::from_utf8_lossy(&line)),
                UplinkLine::Message(_, ToHead::Output(source, data)) => {
                    let shown = self.screen.output(source, &BASE64_STANDARD.decode(data).unwrap_or_default());
                    if shown.is_err() {
                        let _ = self.events.send(ReaderEvent::ReaderLeft(source.stream));
                    }
                    self.slow_down_if_full(source.stream);
                }
                UplinkLine::Message(_, ToHead::Closed(source)) => self.screen.close(source),
                UplinkLine::Message(node, ToHead::Message(message)) => {
                    let last = self.last_message.lock().unwrap().replace((node, message.clone()));
                    // What all nodes have to say is said once.
                    if last.is_none_or(|(its_node, text)| its_node == node || text != message) {
                        self.screen.say(&message);
                    }
                }
                UplinkLine::Message(node, message) => drop(self.events.send(ReaderEvent::From(node, message))),
            }
        }
    }

    fn slow_down_if_full(&self, stream: StandardStream) {
        if !self.screen.await_room(stream, Duration::ZERO) && !self.is_full[stream as usize].swap(true, Relaxed) {
            let _ = self.events.send(ReaderEvent::Full(stream, true));
            let reader = self.clone();
            std::thread::spawn(move || {
                while !reader.screen.await_room(stream, HEARTBEAT) {}
                let _ = reader.events.send(ReaderEvent::Full(stream, false));
                reader.is_full[stream as usize].store(false, Relaxed);
            });
        }
        while !self.screen.queue(stream).await_backlog(MAX_BACKLOG_BYTES, HEARTBEAT / 2) {
            // The silence is our own doing.
            for heard in self.heard.iter() {
                heard.store(true, Relaxed);
            }
        }
    }
}
