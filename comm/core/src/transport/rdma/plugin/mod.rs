//! Hosts one of NCCL's network plug-ins, which is how EFA and Slingshot are reached.
//!
//! A plug-in has nothing to sleep on, and may need both ends to poll. So a thread polls whenever a link's user does not.

mod abi;
mod connection;

use std::ffi::c_int;
use std::sync::{Arc, Mutex, Weak};
use std::thread::Thread;
use std::time::Duration;

use serde_json::Value;

use self::abi::Plugin;
use self::connection::{PluginConnection, Transfers};
use super::affinity::Preference;
use super::endpoint::{Endpoint, RING_BYTES, RdmaProvider};
use crate::{ErrorKind, Result, background, nccl_settings};

pub const DEFAULT_NAME: &str = "libnccl-net.so";
const BUSY_INTERVAL: Duration = Duration::from_micros(20);
const IDLE_INTERVAL: Duration = Duration::from_millis(5);

/// Those that the user has asked for, in the order in which they are to be tried.
pub fn names() -> Vec<String> {
    let list = nccl_settings::get("NCCL_NET_PLUGIN").unwrap_or_default();
    let names = list.split(',').map(str::trim).filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case("none"));
    names.map(String::from).collect()
}

type Polled = Mutex<Vec<Weak<Mutex<Transfers>>>>;

pub struct PluginNetwork {
    plugin: Plugin,
    device: (c_int, String),
    polled: Arc<Polled>,
    poller: Thread,
}

impl PluginNetwork {
    pub(super) fn open(names: &[String], preference: &Preference) -> Result<PluginNetwork> {
        // A plug-in is started once for the process. The settings that name it do not change.
        static PLUGIN: std::sync::OnceLock<Result<Plugin>> = std::sync::OnceLock::new();
        let load =
            || names[1..].iter().fold(Plugin::load(&names[0]), |earlier, name| earlier.or_else(|_| Plugin::load(name)));
        let plugin = PLUGIN.get_or_init(load).clone()?;
        let nearest = preference.order(plugin.devices()?, |(.., path)| path).into_iter().next();
        let lack = || ErrorKind::System.because(format!("the network plug-in {} has no device", plugin.name()));
        let ((number, name, _), _) = nearest.ok_or_else(lack)?;
        let polled = Arc::<Polled>::default();
        let shared = polled.clone();
        let poller = background::spawn("rsrun-plugin", move || poll(&shared))?.thread().clone();
        Ok(PluginNetwork { plugin, device: (number, name), polled, poller })
    }
}

/// It ends once the network and all its links are gone.
fn poll(polled: &Arc<Polled>) {
    loop {
        let mut all = polled.lock().unwrap();
        let mut is_awaited = false;
        all.retain(|transfers| {
            let Some(transfers) = transfers.upgrade() else { return false };
            // Whoever has the lock is polling, or is about to sleep.
            is_awaited |= transfers.try_lock().map_or(true, |mut transfers| {
                transfers.progress();
                transfers.is_awaited()
            });
            true
        });
        if all.is_empty() && Arc::strong_count(polled) == 1 {
            return;
        }
        drop(all);
        std::thread::park_timeout(if is_awaited { BUSY_INTERVAL } else { IDLE_INTERVAL });
    }
}

impl RdmaProvider for PluginNetwork {
    fn describe(&self) -> String {
        format!("{} of the network plug-in {}", self.device.1, self.plugin.name())
    }

    fn locked_bytes_per_link(&self) -> usize {
        2 * RING_BYTES
    }

    fn offer(&self) -> Result<(Box<dyn Endpoint>, Value)> {
        let (connection, description) =
            PluginConnection::listen(self.plugin, (self.device.0, &self.device.1), self.poller.clone())?;
        self.polled.lock().unwrap().push(Arc::downgrade(&connection.transfers));
        Ok((Box::new(connection), serde_json::to_value(description)?))
    }

    fn answer(&self, offer: Value) -> Result<(Box<dyn Endpoint>, Value)> {
        let (mut endpoint, answer) = self.offer()?;
        endpoint.connect(offer).map(|()| (endpoint, answer))
    }
}
