//! What is known of this node before it joins a job.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rsrun_proto::job::network::{Attachment, Interface};
use rsrun_sys::Sysfs;
use rsrun_sys::interfaces::{self, Address};

use crate::cli::Options;
use crate::cli::values::RankCount;
use crate::network::{self, InterfaceChoice};
use crate::profile::{self, Profile};
use crate::rank::environment::Setting;
use crate::rank::slots::{self, Slot};
use crate::text_file;
use crate::topology::Place;
use crate::vars::Vars;

#[derive(Default)]
pub struct Node {
    pub slots: Vec<Slot>,
    pub addresses: Vec<Address>,
    pub attachment: Attachment,
    pub profile: Profile,
    /// What the profile adds to the ranks' environment.
    pub profile_settings: Vec<Setting>,
    /// What NCCL reads from its own files. A variable would override it, so it counts as the user's setting.
    pub nccl_conf: Vec<Setting>,
    /// The interface that the user named, which then holds even in a job of one node.
    pub named_interface: Option<Interface>,
}

impl Node {
    pub fn inspect(options: &Options, place: &Place, vars: &Vars) -> Result<Node> {
        let (sysfs, mut node) = (Sysfs::default(), Node::inspect_for_another(options, place, vars)?);
        let mut effective = vars.clone();
        node.nccl_conf
            .iter()
            .chain(&node.profile_settings)
            .for_each(|setting| effective.set(&setting.name, &setting.value));
        node.addresses = interfaces::addresses()?;

        let own_address = options.local_addr.as_ref().and_then(|text| text.parse().ok());
        let own_address =
            node.addresses.iter().find(|address| Some(address.ip) == own_address && !address.ip.is_loopback());
        let own_address = own_address.map(|address| InterfaceChoice::Subnet(address.ip.into()));
        let profiles = format!("profile {}'s interface", node.profile.name);
        let user_has_chosen = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"].into_iter().any(|name| vars.has(name));
        let choices = [
            ("--interface", options.interface.as_ref()),
            ("--local-addr", own_address.as_ref()),
            (
                profiles.as_str(),
                node.profile.interface.as_ref().filter(|_| !user_has_chosen && !place.is_on_one_machine),
            ),
        ];
        let choice = choices.into_iter().find_map(|(setting, choice)| Some((setting, choice?)));
        node.attachment = network::attachment(&node.addresses, choice, &effective, &sysfs)?;
        node.named_interface = node
            .attachment
            .interfaces
            .iter()
            .find(|interface| interface.eligible && options.interface.is_some())
            .cloned();
        node.slots = slots::plan(place, options, vars, &sysfs)?;
        Ok(node)
    }

    /// As much as can be said of a node from another machine: nothing of its interfaces and devices.
    pub fn inspect_for_another(options: &Options, place: &Place, vars: &Vars) -> Result<Node> {
        let sysfs = Sysfs::default();
        let profile = profile::choose(options.profile.as_deref(), vars, &sysfs)?;
        let mut effective = vars.clone();
        let mut unless_set = |settings: Vec<Setting>| -> Vec<Setting> {
            let is_new = |setting: &Setting| {
                effective.raw(&setting.name).is_none().then(|| effective.set(&setting.name, &setting.value)).is_some()
            };
            settings.into_iter().filter(is_new).collect()
        };
        let nccl_conf = unless_set(nccl_conf(vars));
        let source = format!("profile {}", profile.name);
        let profile_settings =
            unless_set(profile.env.iter().map(|(name, value)| Setting::new(name, value, &source)).collect());
        let ranks = if let RankCount::Exactly(ranks) = place.ranks { ranks } else { 1 };
        let slot =
            || Slot { sees_own_gpu_only: options.share_gpus || options.virtual_local_rank, gpu: None, cpus: None };
        Ok(Node {
            slots: (0..ranks).map(|_| slot()).collect(),
            profile,
            profile_settings,
            nccl_conf,
            ..Node::default()
        })
    }
}

pub fn nccl_conf(vars: &Vars) -> Vec<Setting> {
    let own = vars
        .text("NCCL_CONF_FILE")
        .map(PathBuf::from)
        .or(vars.text("HOME").map(|home| Path::new(home).join(".nccl.conf")));
    let mut settings = Vec::new();
    for path in own.into_iter().chain(["/etc/nccl.conf".into()]) {
        let text = text_file::read_leniently(&path);
        let pairs = text.lines().filter_map(|line| line.split_once('=')).filter(|(name, _)| name.starts_with("NCCL_"));
        settings.extend(pairs.map(|(name, value)| Setting::new(name, value, &path.display().to_string())));
    }
    settings
}
