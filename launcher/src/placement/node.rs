//! What is known of this node before it joins a job.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rsrun_comm::nccl_settings;
use rsrun_proto::job::GpuView;
use rsrun_proto::job::network::{Interface, NetworkInfo};
use rsrun_sys::Sysfs;
use rsrun_sys::interfaces::{self, InterfaceAddress};

use super::gpu_view;
use super::slots::{self, Slot};
use super::{Placement, network};
use crate::config::profile::{self, Profile};
use crate::config::values::InterfaceChoice;
use crate::config::{Options, Setting};
use crate::os::vars::Vars;

const INTERFACE_VARIABLES: [&str; 2] = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"];

#[derive(Default)]
pub struct Node {
    pub slots: Vec<Slot>,
    pub gpus: Option<GpuView>,
    pub addresses: Vec<InterfaceAddress>,
    pub network_info: NetworkInfo,
    pub profile: Profile,
    /// What the profile adds to the ranks' environment.
    pub profile_settings: Vec<Setting>,
    /// What NCCL reads from its own files. A variable would override it, so it counts as the user's setting.
    pub nccl_conf: Vec<Setting>,
    /// The interface that the user named, which then holds even in a job of one node.
    pub named_interface: Option<Interface>,
    /// Settings that cannot work, but that the job may never use.
    pub remarks: Vec<String>,
}

impl Node {
    pub fn inspect(options: &Options, placement: &Placement, vars: &Vars) -> Result<Node> {
        let sysfs = Sysfs::default();
        let mut effective = vars.clone();
        let mut node = Node::from_settings(options, &mut effective)?;
        node.addresses = interfaces::addresses()?;

        let own_address = options.local_addr.as_ref().and_then(|text| text.parse().ok());
        let own_address =
            node.addresses.iter().find(|address| Some(address.ip) == own_address && !address.ip.is_loopback());
        let own_address = own_address.map(|address| InterfaceChoice::Subnet(address.ip.into()));
        let profiles = format!("profile {}'s interface", node.profile.name);
        let user_has_chosen = INTERFACE_VARIABLES.into_iter().any(|name| vars.has(name));
        let choices = [
            ("--interface", options.interface.as_ref()),
            ("--local-addr", own_address.as_ref()),
            (
                profiles.as_str(),
                node.profile.interface.as_ref().filter(|_| !user_has_chosen && !placement.is_on_one_machine),
            ),
        ];
        let choice = choices.into_iter().find_map(|(setting, choice)| Some((setting, choice?)));
        // On one machine rsrun needs no network, and gloo and NCCL read their variables only if the program uses them.
        for name in INTERFACE_VARIABLES.into_iter().filter(|_| placement.is_on_one_machine) {
            let alone: Vars = effective.raw(name).map(|value| (name, value)).into_iter().collect();
            if let Err(mismatch) = network::network_info(&node.addresses, None, &alone, &sysfs) {
                node.remarks.push(mismatch.to_string());
                effective.set(name, "");
            }
        }
        node.network_info = network::network_info(&node.addresses, choice, &effective, &sysfs)?;
        node.named_interface = node
            .network_info
            .interfaces
            .iter()
            .find(|interface| interface.eligible && options.interface.is_some())
            .cloned();
        node.gpus = gpu_view::of(placement, options, vars);
        node.slots = slots::plan(placement, options, vars, node.gpus.as_ref(), &sysfs)?;
        Ok(node)
    }

    /// A node without interfaces and slots. What its files set is added to `vars`, in which the first to set a name wins.
    pub fn from_settings(options: &Options, vars: &mut Vars) -> Result<Node> {
        let profile = profile::choose(options.profile.as_deref(), vars, &Sysfs::default())?;
        let source = format!("profile {}", profile.name);
        let of_profile = profile.env.iter().map(|(name, value)| Setting::new(name, value, &source)).collect();
        let [nccl_conf, profile_settings] = [nccl_conf(vars), of_profile].map(|mut settings| {
            settings.retain(|Setting { name, value, .. }| {
                vars.raw(name).is_none().then(|| vars.set(name, value)).is_some()
            });
            settings
        });
        Ok(Node { profile, profile_settings, nccl_conf, ..Node::default() })
    }
}

pub fn nccl_conf(vars: &Vars) -> Vec<Setting> {
    let own = vars
        .text("NCCL_CONF_FILE")
        .map(PathBuf::from)
        .or(vars.text("HOME").map(|home| Path::new(home).join(".nccl.conf")));
    let of_file = |path: PathBuf| {
        let source = path.display().to_string();
        nccl_settings::read_file(&path).into_iter().map(move |(name, value)| Setting::new(&name, value, &source))
    };
    own.into_iter().chain([nccl_settings::SYSTEM_FILE.into()]).flat_map(of_file).collect()
}
