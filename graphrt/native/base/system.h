// All that differs between operating systems: what the processor can do, pages, threads and files.
#pragma once

#include "base/index.h"

namespace graphrt {

// The instructions that the processor has, and whose registers the system saves.
struct Processor {
  bool is_intel;
  bool avx2, avx512;  // Each with the others that its build is compiled for.
  bool avx_vnni, avx512_vnni, avx512_bf16;
  bool amx;  // Tiles of int8 and of bfloat16. Ask `may_use_tiles` before the first one.
  bool neon_dot, neon_bf16;
};

const Processor& processor();

// Linux gives a process the tiles' registers only on request.
bool may_use_tiles();

constexpr size_t kHugePage = 2 << 20;

// Fresh pages, which take no memory until they are touched; or null. They are never unmapped.
char* map_pages(size_t bytes);

// Let the system have these pages back. They stay usable, and their contents are lost.
void discard_pages(char* start, size_t bytes);

// Advice, which changes no data.
void prefer_huge_pages(char* start, size_t bytes);

// What to call before each fork, and after it in the parent and in the child. Any may be null.
void around_forks(void (*before)(), void (*in_parent)(), void (*in_child)());

// Call `start(context)`. The threads that it starts leave all signals to the application's threads.
void without_signals(void (*start)(void*), void* context);

// A hint to the core that this thread is only waiting.
void relax();

// The size of the file, if the descriptor is open and still stands for that inode; or else -1, as always on Windows.
Index file_size(int descriptor, uint64_t inode);

// Whether all the bytes could be read. The descriptor's own position stays.
bool read_at(int descriptor, Index offset, char* to, Index bytes);

}  // namespace graphrt
