//! Plans for three ranks that together use every operation. The library's tests run them too.
//!
//! They are written in a short notation, the same for every rank. `;` ends an operation, and `|` starts one within the
//! last pipeline. `s2+3` is three scratch chunks from chunk 2 on, `s2@N` is on the next rank, and `s2@*` on a switch
//! group of all. `#N` is a channel to the next rank, and `#N'` a second one. `R`, `N` and `P` stand for the numbers of
//! this rank, the next and the previous.

use serde_json::{Value, json};

pub const RANKS: usize = 3;
const MEET: &str = "rlxsignal #N #P; rlxwait #N #P; nop";
const PART: &str = "nop; signal #N #P; wait #N #P";

pub struct Sample {
    pub name: &'static str,
    collective: &'static str,
    /// In the input, the output and scratch memory.
    chunks: [usize; 3],
    /// The keys that are true.
    flags: &'static [&'static str],
    pub blocks: Vec<String>,
}

pub fn all() -> Vec<Sample> {
    const IN_PLACE: &[&str] = &["inplace"];
    const PACKETS: &[&str] = &["inplace", "use_double_scratch_buffer"];
    let sample = |name, collective, chunks, flags, blocks: &[&str]| {
        let blocks = blocks.iter().map(|block| block.replace("MEET", MEET).replace("PART", PART)).collect();
        Sample { name, collective, chunks, flags, blocks }
    };
    vec![
        sample("two-shot", "allreduce", [3, 3, 0], IN_PLACE, &["MEET; rres iR iR@N iR@P > iR iR@N iR@P; PART"]),
        sample(
            "read-then-store",
            "allreduce",
            [3, 3, 2],
            &[],
            &["MEET; rre iR iR@N > s0; get iR@P > s1; nop; res s0 s1 > oR oR@N oR@P; PART"],
        ),
        sample(
            "groups",
            "allgather",
            [2, 6, 0],
            &[],
            &[
                "MEET; barrier 2; put i0+2 > oRR+2@N slice=0/2; get i0+2@N > oNN+2 slice=1/2; barrier 2; PART",
                "copy i0+2 > oRR+2; barrier 2; put i0+2 > oRR+2@N slice=1/2; get i0+2@N > oNN+2 slice=0/2; barrier 2",
            ],
        ),
        sample(
            "ports",
            "reducescatter",
            [3, 1, 3],
            IN_PLACE,
            &["signal #N #P port; wait #N #P port; nop; pwsf iN > s0@N #N port; put iP > s1@P #P port; \
             signal #P port; flush #P port; wait #N #P port; nop; re iR s0 s1 > o0"],
        ),
        sample(
            "answered",
            "allgather",
            [1, 3, 0],
            IN_PLACE,
            &["signal #N #P port; wait #N #P port; nop; pws i0 i0 > oR@N oR@P #N #P port; wait #N #P port; \
             signal #N #P port; wait #N #P port"],
        ),
        sample(
            "pipeline",
            "alltoall",
            [3, 3, 2],
            IN_PLACE,
            &[
                "rlxsignal #N' #P'; rlxwait #N' #P'; nop; pipeline 2; | put iN iP > s0@N s1@P; | nop; | signal #N #P; \
             | sem_release 0",
                "pipeline 2; | sem_acquire 0; | wait #N #P; | nop; | copy s0 > oP; | copy s1 > oN",
            ],
        ),
        sample(
            "packets",
            "allreduce",
            [3, 3, 5],
            PACKETS,
            &["ppkt iN iP > s3@N s4@P; respkt iR s3 s4 > iR sR@N sR@P", "upkt sN > oN; upkt sP > oP"],
        ),
        sample(
            "forwarded",
            "allgather",
            [1, 3, 3],
            PACKETS,
            &["cpkt i0 > sR; rppkt sR > sR@N; rppkt sR > sR@P #P port; upkt sN > oN; upkt sP > oP"],
        ),
        sample(
            "packet-ring",
            "allreduce",
            [3, 3, 7],
            PACKETS,
            &["ppkt iN > s3@N; ppkt iP > s4@P; recpkt iR s3 > iR s5; nop; recspkt iR s4 > iR s6 sR@N; nop; \
             ppkt s6 > sR@P #P port; upkt sN > oN; upkt sP > oP"],
        ),
        sample(
            "packet-shares",
            "reducescatter",
            [3, 1, 2],
            &["use_double_scratch_buffer"],
            &["ppkt iN iP > s0@N s1@P; repkt iR s0 s1 > o0"],
        ),
        sample("switch", "allreduce", [3, 3, 0], IN_PLACE, &["MEET; glres iR@* > iR@*; PART"]),
        sample("switch-unfused", "allreduce", [3, 3, 1], &[], &["MEET; glre iR@* > s0; nop; gstore s0 > oR@*; PART"]),
        sample(
            "switch-packets",
            "allgather",
            [1, 3, 4],
            PACKETS,
            &["cpkt i0 > s3; gstorepkt s3 > sR@*; upkt sN > oN; upkt sP > oP; upkt sR > oR"],
        ),
    ]
}

const AREAS: [&str; 3] = ["i", "o", "s"];
const CHANNEL_TYPES: [&str; 3] = ["memory", "port", "switch"];

impl Sample {
    /// The alignment is one byte, so that a test's chunks can be a few bytes long.
    pub fn json(&self) -> Value {
        let mut plan = json!({
            "name": self.name, "collective": self.collective, "protocol": "Simple", "inplace": false,
            "use_double_scratch_buffer": false, "buffer_alignment": 1,
            "gpus": Vec::from_iter((0..RANKS).map(|rank| self.gpu(rank))),
        });
        self.flags.iter().for_each(|&flag| plan[flag] = true.into());
        plan
    }

    /// Every rank lists all channels and buffers, and each block those that it uses.
    fn gpu(&self, rank: usize) -> Value {
        let everyone = Vec::from_iter(0..RANKS);
        let twice = everyone.repeat(2);
        let paired = ["memory", "port"].map(|kind| json!({"channel_type": kind, "connected_to": twice}));
        let groups = json!([{"size": RANKS, "ranks": everyone}]);
        let switches = AREAS.map(|area| json!({"channel_type": "switch", "buffer_type": area, "rank_groups": groups}));
        let remote =
            |peer| AREAS.map(|area| json!({"rank": peer, "type": area, "access_channel_types": ["memory", "port"]}));
        json!({
            "id": rank, "input_chunks": self.chunks[0], "output_chunks": self.chunks[1], "scratch_chunks": self.chunks[2],
            "channels": ([&paired[..], &switches[..]].concat()),
            "remote_buffers": Vec::from_iter((0..RANKS).flat_map(remote)),
            "semaphores": [{"init_value": 0}],
            "threadblocks": Vec::from_iter(self.blocks.iter().enumerate().map(|(id, text)| block(rank, id, text))),
        })
    }
}

fn block(rank: usize, id: usize, text: &str) -> Value {
    let mut text = text.to_string();
    for (letter, distance) in [("R", 0), ("N", 1), ("P", RANKS - 1)] {
        let number = (rank + distance) % RANKS;
        text = text.replace(&letter.repeat(2), &(2 * number).to_string()).replace(letter, &number.to_string());
    }
    let mut lists = Lists::default();
    let mut ops = Vec::<Value>::new();
    for operation in text.split(';').map(str::trim) {
        match operation.strip_prefix('|') {
            Some(inner) => ops.last_mut().unwrap()["ops"].as_array_mut().unwrap().push(lists.operation(inner)),
            None => ops.push(lists.operation(operation)),
        }
    }
    let channels = (0..3).map(|n| json!({"channel_type": CHANNEL_TYPES[n], "channel_ids": lists.channels[n]}));
    let buffers =
        (0..2).map(|n| json!({"access_channel_type": CHANNEL_TYPES[n], "remote_buffer_ids": lists.buffers[n]}));
    json!({"id": id, "ops": ops, "channels": Vec::from_iter(channels), "remote_buffer_refs": Vec::from_iter(buffers)})
}

/// A block's ids, by channel type.
#[derive(Default)]
struct Lists {
    channels: [Vec<usize>; 3],
    buffers: [Vec<usize>; 3],
}

fn listed(list: &mut Vec<usize>, entry: usize) -> usize {
    list.iter().position(|&each| each == entry).unwrap_or_else(|| {
        list.push(entry);
        list.len() - 1
    })
}

fn number(text: &str) -> usize {
    text.parse().unwrap()
}

impl Lists {
    fn operation(&mut self, text: &str) -> Value {
        let (name, rest) = text.trim().split_once(' ').unwrap_or((text.trim(), ""));
        match name {
            "nop" => return json!({"name": name}),
            "barrier" => return json!({"name": name, "barrier_id": 0, "num_threadblocks": number(rest)}),
            "sem_release" | "sem_acquire" => return json!({"name": name, "semaphore_ids": [number(rest)]}),
            "pipeline" => {
                return json!({"name": name, "iter_context": {"unit_size": number(rest), "num_chunks": 1}, "ops": []});
            }
            _ => {}
        }
        let kind = if rest.contains('*') { 2 } else { usize::from(rest.contains("port")) };
        let mut operation = json!({"name": name, "channel_type": CHANNEL_TYPES[kind], "src_buff": [], "dst_buff": [], "channel_ids": []});
        let mut side = "src_buff";
        for word in rest.split_whitespace().filter(|&word| word != "port") {
            if word == ">" {
                side = "dst_buff";
            } else if let Some((index, size)) = word.strip_prefix("slice=").and_then(|slice| slice.split_once('/')) {
                operation["tbg_info"] = json!({"tb_id": number(index), "tbg_size": number(size)});
            } else if let Some(peer) = word.strip_prefix('#') {
                let channel = peer.strip_suffix('\'').map_or_else(|| number(peer), |peer| RANKS + number(peer));
                operation["channel_ids"].as_array_mut().unwrap().push(listed(&mut self.channels[kind], channel).into());
            } else {
                operation[side].as_array_mut().unwrap().push(self.operand(word, kind));
            }
        }
        if name == "glre" {
            let (from, to) = (&operation["src_buff"][0], &operation["dst_buff"][0]);
            let ids = [&from["switch_channel_id"]];
            return json!({"name": name, "channel_ids": ids, "buffer_offset": from["index"], "dst_chunk": to});
        }
        operation
    }

    fn operand(&mut self, word: &str, kind: usize) -> Value {
        let (letter, rest) = word.split_at(1);
        let area = AREAS.iter().position(|&each| each == letter).unwrap();
        let (chunks, owner) = rest.split_once('@').unwrap_or((rest, ""));
        let (index, size) = chunks.split_once('+').unwrap_or((chunks, "1"));
        let (key, id): (_, Value) = match owner {
            "" => ("type", letter.into()),
            "*" => ("switch_channel_id", listed(&mut self.channels[2], area).into()),
            peer => ("buffer_id", listed(&mut self.buffers[kind], 3 * number(peer) + area).into()),
        };
        json!({key: id, "index": number(index), "size": number(size)})
    }
}
