// Generated from src/cuda/layouts.rs, which explains these. Do not edit.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// NVRTC has no offsetof.
#define OFFSET(type, field) u64(__INTADDR__(&((type*)0)->field))

constexpr u32 MESSAGES = 0x9;

enum Kind : u32 { BEGAN = 0, ENDED = 1, SEND = 2, RECEIVE = 3, REDUCE = 4, WAIT = 5 };

enum Operator : u32 { SUM = 0, PRODUCT = 1, MAX = 2, MIN = 3, AVERAGE = 4 };

struct alignas(64) RingHeader {
  u64 waited;
  u64 waits;
};
static_assert(sizeof(RingHeader) == 64);
static_assert(OFFSET(RingHeader, waited) == 0);
static_assert(OFFSET(RingHeader, waits) == 8);

constexpr int MAX_RANKS = 0x20;
constexpr int MAX_BLOCKS = 0x40;
constexpr int WORK_THREADS = 0x200;
constexpr int SMALL_THREADS = 0x400;
constexpr int MAX_FUSED = 0x80;
constexpr int MAX_FUSED_OFFERS = 0x400;
constexpr int SCRATCH_BYTES = 0x100000;
constexpr int TABLE_BYTES = 0x3000;
constexpr int MAX_MESSAGES = 0x70;
constexpr int LANES = 0x20;
constexpr int LANE_BYTES = 0x20000;
constexpr int PACKETS_OFFSET = 0x4000;
constexpr int PACKET_BYTES = 0x10;
constexpr int HEADER_PACKETS = 0x8;
constexpr u64 UNREACHABLE = 0xffffffffffffffff;
constexpr u64 NO_SIGNATURE = 0x0;
constexpr u64 MESSAGE_SIGNATURE = 0xf000000000000000;
constexpr u32 CHANNEL_BITS = 0x8;
constexpr u64 OFFERED = 0x80;
constexpr u32 DISTANT = 0x20;
constexpr u64 MISMATCH = 0x1;
constexpr u64 LOST = 0x2;

enum Pattern : u32 { PAIRS = 0, GATHERS = 1, SHARES = 2 };

enum Storage : u8 { IN_INPUT = 0, IN_OUTPUT = 1, IN_SCRATCH = 2, TO_PEER = 3, FROM_PEER = 4 };

enum NumberEncoding : u32 { INTEGER8 = 0, INTEGER32 = 1, INTEGER64 = 2, FLOAT16 = 3, BRAIN_FLOAT16 = 4, FLOAT32 = 5, FLOAT64 = 6 };

struct alignas(8) TraceCounters {
  u64 waited;
  u64 waits;
  u32 taken;
};
static_assert(sizeof(TraceCounters) == 24);
static_assert(OFFSET(TraceCounters, waited) == 0);
static_assert(OFFSET(TraceCounters, waits) == 8);
static_assert(OFFSET(TraceCounters, taken) == 16);

struct alignas(8) Journal {
  u32 calls;
  u32 messages;
  u64 call_began;
  u64 step_began;
  u64 step_ended;
};
static_assert(sizeof(Journal) == 32);
static_assert(OFFSET(Journal, calls) == 0);
static_assert(OFFSET(Journal, messages) == 4);
static_assert(OFFSET(Journal, call_began) == 8);
static_assert(OFFSET(Journal, step_began) == 16);
static_assert(OFFSET(Journal, step_ended) == 24);

struct alignas(8) TraceTarget {
  RingHeader* ring;
  TraceCounters* counters;
  Journal* journal;
  u64 communicator;
  u64 bytes;
  u32 slots;
  u32 member;
  u32 ranks;
  u16 operation;
  u16 venue;
};
static_assert(sizeof(TraceTarget) == 56);
static_assert(OFFSET(TraceTarget, ring) == 0);
static_assert(OFFSET(TraceTarget, counters) == 8);
static_assert(OFFSET(TraceTarget, journal) == 16);
static_assert(OFFSET(TraceTarget, communicator) == 24);
static_assert(OFFSET(TraceTarget, bytes) == 32);
static_assert(OFFSET(TraceTarget, slots) == 40);
static_assert(OFFSET(TraceTarget, member) == 44);
static_assert(OFFSET(TraceTarget, ranks) == 48);
static_assert(OFFSET(TraceTarget, operation) == 52);
static_assert(OFFSET(TraceTarget, venue) == 54);

struct alignas(8) Mark {
  TraceTarget trace;
  u32 calls;
  u32 weight;
};
static_assert(sizeof(Mark) == 64);
static_assert(OFFSET(Mark, trace) == 0);
static_assert(OFFSET(Mark, calls) == 56);
static_assert(OFFSET(Mark, weight) == 60);

struct alignas(8) PeerError {
  u64 cause;
  u64 peer;
  u64 ours;
  u64 theirs;
};
static_assert(sizeof(PeerError) == 32);
static_assert(OFFSET(PeerError, cause) == 0);
static_assert(OFFSET(PeerError, peer) == 8);
static_assert(OFFSET(PeerError, ours) == 16);
static_assert(OFFSET(PeerError, theirs) == 24);

struct alignas(8) HostStatus {
  u32 aborted;
  u32 gone;
  PeerError errors[MAX_RANKS + 1];
};
static_assert(sizeof(HostStatus) == 1064);
static_assert(OFFSET(HostStatus, aborted) == 0);
static_assert(OFFSET(HostStatus, gone) == 4);
static_assert(OFFSET(HostStatus, errors) == 8);

struct alignas(8) KernelState {
  u32 dead;
  u32 started;
  u32 finished;
  u32 gate;
  u32 calls[MAX_BLOCKS];
  u64 barriers[MAX_BLOCKS];
};
static_assert(sizeof(KernelState) == 784);
static_assert(OFFSET(KernelState, dead) == 0);
static_assert(OFFSET(KernelState, started) == 4);
static_assert(OFFSET(KernelState, finished) == 8);
static_assert(OFFSET(KernelState, gate) == 12);
static_assert(OFFSET(KernelState, calls) == 16);
static_assert(OFFSET(KernelState, barriers) == 272);

struct alignas(8) Control {
  HostStatus* status;
  KernelState* state;
  TraceTarget trace;
};
static_assert(sizeof(Control) == 72);
static_assert(OFFSET(Control, status) == 0);
static_assert(OFFSET(Control, state) == 8);
static_assert(OFFSET(Control, trace) == 16);

struct alignas(64) Flag {
  u32 set;
  u32 set_upper;
  u32 delivered;
  u32 delivered_upper;
  u64 signature;
  u64 bytes;
  u64 address;
};
static_assert(sizeof(Flag) == 64);
static_assert(OFFSET(Flag, set) == 0);
static_assert(OFFSET(Flag, set_upper) == 4);
static_assert(OFFSET(Flag, delivered) == 8);
static_assert(OFFSET(Flag, delivered_upper) == 12);
static_assert(OFFSET(Flag, signature) == 16);
static_assert(OFFSET(Flag, bytes) == 24);
static_assert(OFFSET(Flag, address) == 32);

struct alignas(8) MessageChannel {
  u8* lanes;
  Flag* awaited;
  Flag* signalled;
  u32 peer;
  u16 rank;
  bool sends;
  u8 blocks;
};
static_assert(sizeof(MessageChannel) == 32);
static_assert(OFFSET(MessageChannel, lanes) == 0);
static_assert(OFFSET(MessageChannel, awaited) == 8);
static_assert(OFFSET(MessageChannel, signalled) == 16);
static_assert(OFFSET(MessageChannel, peer) == 24);
static_assert(OFFSET(MessageChannel, rank) == 28);
static_assert(OFFSET(MessageChannel, sends) == 30);
static_assert(OFFSET(MessageChannel, blocks) == 31);

struct alignas(8) Arithmetic {
  u32 data_type;
  Operator op;
  const void* factor_address;
  u64 factor;
};
static_assert(sizeof(Arithmetic) == 24);
static_assert(OFFSET(Arithmetic, data_type) == 0);
static_assert(OFFSET(Arithmetic, op) == 4);
static_assert(OFFSET(Arithmetic, factor_address) == 8);
static_assert(OFFSET(Arithmetic, factor) == 16);

struct alignas(8) ByteCopy {
  u8* into;
  const u8* from;
  u64 bytes;
};
static_assert(sizeof(ByteCopy) == 24);
static_assert(OFFSET(ByteCopy, into) == 0);
static_assert(OFFSET(ByteCopy, from) == 8);
static_assert(OFFSET(ByteCopy, bytes) == 16);

struct alignas(8) Fold {
  u64 bytes;
  u16 source_count;
  u16 target_count;
  int scaled_source;
  const u8* sources[MAX_RANKS];
  u8* targets[MAX_RANKS];
};
static_assert(sizeof(Fold) == 528);
static_assert(OFFSET(Fold, bytes) == 0);
static_assert(OFFSET(Fold, source_count) == 8);
static_assert(OFFSET(Fold, target_count) == 10);
static_assert(OFFSET(Fold, scaled_source) == 12);
static_assert(OFFSET(Fold, sources) == 16);
static_assert(OFFSET(Fold, targets) == 272);

struct alignas(8) Work {
  Fold fold;
  u32 copy_count;
  u32 scaled_copies;
  u64 longest_copy;
  ByteCopy copies[2 * MAX_RANKS];
};
static_assert(sizeof(Work) == 2080);
static_assert(OFFSET(Work, fold) == 0);
static_assert(OFFSET(Work, copy_count) == 528);
static_assert(OFFSET(Work, scaled_copies) == 532);
static_assert(OFFSET(Work, longest_copy) == 536);
static_assert(OFFSET(Work, copies) == 544);

struct alignas(8) StepPeer {
  Flag* awaited;
  Flag* signalled;
  u64 sent;
  u64 received;
};
static_assert(sizeof(StepPeer) == 32);
static_assert(OFFSET(StepPeer, awaited) == 0);
static_assert(OFFSET(StepPeer, signalled) == 8);
static_assert(OFFSET(StepPeer, sent) == 16);
static_assert(OFFSET(StepPeer, received) == 24);

struct alignas(8) StreamStep {
  Control control;
  Arithmetic arithmetic;
  u64 expected;
  u64 announced;
  u32 opens;
  u32 closes;
  StepPeer peers[MAX_RANKS];
  Work work;
};
static_assert(sizeof(StreamStep) == 3224);
static_assert(OFFSET(StreamStep, control) == 0);
static_assert(OFFSET(StreamStep, arithmetic) == 72);
static_assert(OFFSET(StreamStep, expected) == 96);
static_assert(OFFSET(StreamStep, announced) == 104);
static_assert(OFFSET(StreamStep, opens) == 112);
static_assert(OFFSET(StreamStep, closes) == 116);
static_assert(OFFSET(StreamStep, peers) == 120);
static_assert(OFFSET(StreamStep, work) == 1144);

struct alignas(8) Collective {
  Control control;
  Arithmetic arithmetic;
  u64 signature;
  const u8* input;
  u8* output;
  u64 bytes;
  u64 input_stride;
  u64 output_stride;
  u32 senders;
  u32 receivers;
  u32 rank;
  u32 ranks;
  Pattern pattern;
  u32 scales;
  u32 packets_per_slot;
  u32 staging_offset;
  u32 chunk_bytes;
  u32 chunks;
  u32 slot_bytes;
  u64 share_bytes;
  u32 shareless;
  u32 is_two_shot;
  u8* inboxes[MAX_RANKS];
};
static_assert(sizeof(Collective) == 464);
static_assert(OFFSET(Collective, control) == 0);
static_assert(OFFSET(Collective, arithmetic) == 72);
static_assert(OFFSET(Collective, signature) == 96);
static_assert(OFFSET(Collective, input) == 104);
static_assert(OFFSET(Collective, output) == 112);
static_assert(OFFSET(Collective, bytes) == 120);
static_assert(OFFSET(Collective, input_stride) == 128);
static_assert(OFFSET(Collective, output_stride) == 136);
static_assert(OFFSET(Collective, senders) == 144);
static_assert(OFFSET(Collective, receivers) == 148);
static_assert(OFFSET(Collective, rank) == 152);
static_assert(OFFSET(Collective, ranks) == 156);
static_assert(OFFSET(Collective, pattern) == 160);
static_assert(OFFSET(Collective, scales) == 164);
static_assert(OFFSET(Collective, packets_per_slot) == 168);
static_assert(OFFSET(Collective, staging_offset) == 172);
static_assert(OFFSET(Collective, chunk_bytes) == 176);
static_assert(OFFSET(Collective, chunks) == 180);
static_assert(OFFSET(Collective, slot_bytes) == 184);
static_assert(OFFSET(Collective, share_bytes) == 192);
static_assert(OFFSET(Collective, shareless) == 200);
static_assert(OFFSET(Collective, is_two_shot) == 204);
static_assert(OFFSET(Collective, inboxes) == 208);

struct alignas(8) FusedCall {
  const u8* input;
  u8* output;
  u32 bytes;
  u32 first_word;
};
static_assert(sizeof(FusedCall) == 24);
static_assert(OFFSET(FusedCall, input) == 0);
static_assert(OFFSET(FusedCall, output) == 8);
static_assert(OFFSET(FusedCall, bytes) == 16);
static_assert(OFFSET(FusedCall, first_word) == 20);

struct alignas(8) Fused {
  Collective collective;
  u64 count;
  FusedCall calls[MAX_FUSED];
};
static_assert(sizeof(Fused) == 3544);
static_assert(OFFSET(Fused, collective) == 0);
static_assert(OFFSET(Fused, count) == 464);
static_assert(OFFSET(Fused, calls) == 472);

struct alignas(8) Offer {
  u64 input;
  u64 output;
};
static_assert(sizeof(Offer) == 16);
static_assert(OFFSET(Offer, input) == 0);
static_assert(OFFSET(Offer, output) == 8);

struct alignas(8) Large {
  Collective collective;
  Offer offers[MAX_RANKS];
};
static_assert(sizeof(Large) == 976);
static_assert(OFFSET(Large, collective) == 0);
static_assert(OFFSET(Large, offers) == 464);

struct alignas(8) GroupCall {
  Arithmetic arithmetic;
  const u8* input;
  u8* output;
  u64 bytes;
  u64 share_bytes;
  u32 senders;
  u32 receivers;
  u32 chunk_bytes;
  u32 chunks;
  u16 first_block;
  u16 blocks;
  u32 first_warp;
  u32 first_packet;
  u8 pattern;
  u8 scales;
  u8 shareless;
  u8 is_two_shot;
  u8 has_input_stride;
  u8 has_output_stride;
};
static_assert(sizeof(GroupCall) == 96);
static_assert(OFFSET(GroupCall, arithmetic) == 0);
static_assert(OFFSET(GroupCall, input) == 24);
static_assert(OFFSET(GroupCall, output) == 32);
static_assert(OFFSET(GroupCall, bytes) == 40);
static_assert(OFFSET(GroupCall, share_bytes) == 48);
static_assert(OFFSET(GroupCall, senders) == 56);
static_assert(OFFSET(GroupCall, receivers) == 60);
static_assert(OFFSET(GroupCall, chunk_bytes) == 64);
static_assert(OFFSET(GroupCall, chunks) == 68);
static_assert(OFFSET(GroupCall, first_block) == 72);
static_assert(OFFSET(GroupCall, blocks) == 74);
static_assert(OFFSET(GroupCall, first_warp) == 76);
static_assert(OFFSET(GroupCall, first_packet) == 80);
static_assert(OFFSET(GroupCall, pattern) == 84);
static_assert(OFFSET(GroupCall, scales) == 85);
static_assert(OFFSET(GroupCall, shareless) == 86);
static_assert(OFFSET(GroupCall, is_two_shot) == 87);
static_assert(OFFSET(GroupCall, has_input_stride) == 88);
static_assert(OFFSET(GroupCall, has_output_stride) == 89);

struct alignas(8) FusedGroup {
  Collective collective;
  u32 count;
  u32 large_count;
  u32 warps;
  GroupCall calls[MAX_FUSED];
  Offer offers[MAX_FUSED_OFFERS];
};
static_assert(sizeof(FusedGroup) == 29152);
static_assert(OFFSET(FusedGroup, collective) == 0);
static_assert(OFFSET(FusedGroup, count) == 464);
static_assert(OFFSET(FusedGroup, large_count) == 468);
static_assert(OFFSET(FusedGroup, warps) == 472);
static_assert(OFFSET(FusedGroup, calls) == 480);
static_assert(OFFSET(FusedGroup, offers) == 12768);

struct alignas(8) Pack {
  const KernelState* state;
  u8* packed;
  u32 block_bytes;
  u32 blocks;
  u32 unpacks;
  FusedCall calls[MAX_FUSED];
};
static_assert(sizeof(Pack) == 3104);
static_assert(OFFSET(Pack, state) == 0);
static_assert(OFFSET(Pack, packed) == 8);
static_assert(OFFSET(Pack, block_bytes) == 16);
static_assert(OFFSET(Pack, blocks) == 20);
static_assert(OFFSET(Pack, unpacks) == 24);
static_assert(OFFSET(Pack, calls) == 32);

struct alignas(8) Message {
  u8* buffer;
  u64 packed;
};
static_assert(sizeof(Message) == 16);
static_assert(OFFSET(Message, buffer) == 0);
static_assert(OFFSET(Message, packed) == 8);

struct alignas(8) Exchange {
  Control control;
  u64 message_count;
  u64 first_byte;
  u64 last_byte;
  MessageChannel channels[2 * MAX_RANKS];
  Message messages[MAX_MESSAGES];
};
static_assert(sizeof(Exchange) == 3936);
static_assert(OFFSET(Exchange, control) == 0);
static_assert(OFFSET(Exchange, message_count) == 72);
static_assert(OFFSET(Exchange, first_byte) == 80);
static_assert(OFFSET(Exchange, last_byte) == 88);
static_assert(OFFSET(Exchange, channels) == 96);
static_assert(OFFSET(Exchange, messages) == 2144);

struct alignas(4) Row {
  u32 block;
  u32 row;
};
static_assert(sizeof(Row) == 8);
static_assert(OFFSET(Row, block) == 0);
static_assert(OFFSET(Row, row) == 4);

struct alignas(8) RowCopy {
  u8* buffer;
  u8* slot;
  const Row* rows;
  u64 block_bytes;
  u32 slice_bytes;
  u32 part_bytes;
  u32 region_bytes;
  u32 row_count;
  u32 only_row;
  u32 fills_slot;
};
static_assert(sizeof(RowCopy) == 56);
static_assert(OFFSET(RowCopy, buffer) == 0);
static_assert(OFFSET(RowCopy, slot) == 8);
static_assert(OFFSET(RowCopy, rows) == 16);
static_assert(OFFSET(RowCopy, block_bytes) == 24);
static_assert(OFFSET(RowCopy, slice_bytes) == 32);
static_assert(OFFSET(RowCopy, part_bytes) == 36);
static_assert(OFFSET(RowCopy, region_bytes) == 40);
static_assert(OFFSET(RowCopy, row_count) == 44);
static_assert(OFFSET(RowCopy, only_row) == 48);
static_assert(OFFSET(RowCopy, fills_slot) == 52);

struct alignas(8) ProxyStep {
  Control control;
  u64* posted;
  u64 signature;
  u32 workers;
  u32 neighbours;
  Flag* done;
  RowCopy copy;
};
static_assert(sizeof(ProxyStep) == 160);
static_assert(OFFSET(ProxyStep, control) == 0);
static_assert(OFFSET(ProxyStep, posted) == 72);
static_assert(OFFSET(ProxyStep, signature) == 80);
static_assert(OFFSET(ProxyStep, workers) == 88);
static_assert(OFFSET(ProxyStep, neighbours) == 92);
static_assert(OFFSET(ProxyStep, done) == 96);
static_assert(OFFSET(ProxyStep, copy) == 104);

struct alignas(8) Operand {
  u32 index;
  Storage storage;
  u8 peer;
  bool is_wide;
  u8 padding;
};
static_assert(sizeof(Operand) == 8);
static_assert(OFFSET(Operand, index) == 0);
static_assert(OFFSET(Operand, storage) == 4);
static_assert(OFFSET(Operand, peer) == 5);
static_assert(OFFSET(Operand, is_wide) == 6);
static_assert(OFFSET(Operand, padding) == 7);

struct alignas(8) Move {
  Operand into;
  u32 first_source;
  u32 source_count;
};
static_assert(sizeof(Move) == 16);
static_assert(OFFSET(Move, into) == 0);
static_assert(OFFSET(Move, first_source) == 8);
static_assert(OFFSET(Move, source_count) == 12);

struct alignas(4) HalfRound {
  u32 first_move;
  u32 move_count;
  u32 sends;
  u32 reduces;
  u32 messages[MAX_RANKS];
};
static_assert(sizeof(HalfRound) == 144);
static_assert(OFFSET(HalfRound, first_move) == 0);
static_assert(OFFSET(HalfRound, move_count) == 4);
static_assert(OFFSET(HalfRound, sends) == 8);
static_assert(OFFSET(HalfRound, reduces) == 12);
static_assert(OFFSET(HalfRound, messages) == 16);

struct alignas(8) PacketPlan {
  Collective collective;
  u64* scratch;
  const u64* tables;
  u32 half_count;
  u32 move_count;
  u32 table_words;
  u32 widening;
  u32 message_widening;
  u32 words_per_block;
};
static_assert(sizeof(PacketPlan) == 504);
static_assert(OFFSET(PacketPlan, collective) == 0);
static_assert(OFFSET(PacketPlan, scratch) == 464);
static_assert(OFFSET(PacketPlan, tables) == 472);
static_assert(OFFSET(PacketPlan, half_count) == 480);
static_assert(OFFSET(PacketPlan, move_count) == 484);
static_assert(OFFSET(PacketPlan, table_words) == 488);
static_assert(OFFSET(PacketPlan, widening) == 492);
static_assert(OFFSET(PacketPlan, message_widening) == 496);
static_assert(OFFSET(PacketPlan, words_per_block) == 500);

struct alignas(8) Plan {
  Control control;
  Arithmetic arithmetic;
  u64 signature;
  u8* input;
  u8* output;
  u8* scratch;
  const HalfRound* halves;
  const Move* moves;
  const Operand* sources;
  u64 chunk;
  u32 slice;
  u32 size;
  u32 wide_size;
  u32 half_count;
  u32 ranks;
  u32 partial_chunks;
  u32 staged_chunks;
  u32 scales;
  MessageChannel from[MAX_RANKS];
  MessageChannel to[MAX_RANKS];
};
static_assert(sizeof(Plan) == 2240);
static_assert(OFFSET(Plan, control) == 0);
static_assert(OFFSET(Plan, arithmetic) == 72);
static_assert(OFFSET(Plan, signature) == 96);
static_assert(OFFSET(Plan, input) == 104);
static_assert(OFFSET(Plan, output) == 112);
static_assert(OFFSET(Plan, scratch) == 120);
static_assert(OFFSET(Plan, halves) == 128);
static_assert(OFFSET(Plan, moves) == 136);
static_assert(OFFSET(Plan, sources) == 144);
static_assert(OFFSET(Plan, chunk) == 152);
static_assert(OFFSET(Plan, slice) == 160);
static_assert(OFFSET(Plan, size) == 164);
static_assert(OFFSET(Plan, wide_size) == 168);
static_assert(OFFSET(Plan, half_count) == 172);
static_assert(OFFSET(Plan, ranks) == 176);
static_assert(OFFSET(Plan, partial_chunks) == 180);
static_assert(OFFSET(Plan, staged_chunks) == 184);
static_assert(OFFSET(Plan, scales) == 188);
static_assert(OFFSET(Plan, from) == 192);
static_assert(OFFSET(Plan, to) == 1216);
