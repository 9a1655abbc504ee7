#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr int WARP = 32;
constexpr u32 WHOLE_WARP = ~0u;
// One warp has a thread for each rank.
constexpr int MAX_RANKS = WARP;
constexpr int MAX_BLOCKS = 64;
