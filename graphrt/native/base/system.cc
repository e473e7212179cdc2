#include "base/system.h"

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace graphrt {
namespace {

#if defined(__x86_64__)
struct Leaf {
  explicit Leaf(unsigned leaf, unsigned part = 0) { __get_cpuid_count(leaf, part, &a, &b, &c, &d); }
  unsigned a = 0, b = 0, c = 0, d = 0;
};

template <class... Places>
bool has_bits(unsigned word, Places... places) {
  return ((word >> places & 1) && ...);
}

Processor detect() {
  const Leaf basic(1), extended(7), more(7, 1);
  unsigned saved = 0;  // The kinds of register that the system saves.
  if (has_bits(basic.c, 27)) asm("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  Processor found{};
  found.is_intel = Leaf(0).b == signature_INTEL_ebx;
  // FMA, AVX and F16C; BMI1, AVX2 and BMI2.
  found.avx2 = has_bits(saved, 1, 2) && has_bits(basic.c, 12, 28, 29) && has_bits(extended.b, 3, 5, 8);
  found.avx512 = found.avx2 && has_bits(saved, 5, 6, 7) && has_bits(extended.b, 16, 17, 30, 31);  // F, DQ, BW and VL.
  found.avx_vnni = found.avx2 && has_bits(more.a, 4);
  found.avx512_vnni = found.avx512 && has_bits(extended.c, 11);
  found.avx512_bf16 = found.avx512 && has_bits(more.a, 5);
  found.amx = found.avx512 && has_bits(saved, 17, 18) && has_bits(extended.d, 22, 24, 25);
  return found;
}
#else
Processor detect() {
  Processor found{};
#if defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kDot = 1 << 20, kBFloat16 = 1 << 14;
  found.neon_dot = getauxval(AT_HWCAP) & kDot;
  found.neon_bf16 = getauxval(AT_HWCAP2) & kBFloat16;
#elif defined(__aarch64__) && defined(__APPLE__)
  found.neon_dot = true;  // Every Apple processor has it.
#endif
  return found;
}
#endif

[[maybe_unused]] const Processor& at_load = processor();  // No fork can then fall in the middle of the first call.

}  // namespace

const Processor& processor() {
  static const Processor found = detect();
  return found;
}

bool may_use_tiles() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return processor().amx && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return processor().amx;
#endif
}

void prefer_huge_pages([[maybe_unused]] char* start, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
}

void relax() {
#if defined(__x86_64__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

#if defined(_WIN32)

char* map_pages(size_t bytes) {
  return static_cast<char*>(VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE));
}

// The range may span neighbouring mappings, which Windows takes only one at a time.
void discard_pages(char* start, size_t bytes) {
  MEMORY_BASIC_INFORMATION mapping;
  for (char* end = start + bytes; start < end && VirtualQuery(start, &mapping, sizeof mapping); start += bytes) {
    bytes = start + mapping.RegionSize < end ? mapping.RegionSize : end - start;
    VirtualAlloc(start, bytes, MEM_RESET, PAGE_READWRITE);
    VirtualUnlock(start, bytes);  // For pages that are not locked, this takes them out of the working set.
  }
}

void around_forks(void (*)(), void (*)(), void (*)()) {}
void without_signals(void (*start)(void*), void* context) { start(context); }
Index file_size(int, uint64_t) { return -1; }
bool read_at(int, Index, char*, Index) { return false; }

#else

char* map_pages(size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages == MAP_FAILED ? nullptr : static_cast<char*>(pages);
}

void discard_pages(char* start, size_t bytes) {
#if defined(__APPLE__)  // Its MADV_DONTNEED frees nothing.
  madvise(start, bytes, MADV_FREE);
#else
  madvise(start, bytes, MADV_DONTNEED);
#endif
}

void around_forks(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  pthread_atfork(before, in_parent, in_child);
}

void without_signals(void (*start)(void*), void* context) {
  struct Blocked {
    Blocked() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~Blocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before;
  } const blocked;
  start(context);
}

Index file_size(int descriptor, uint64_t inode) {
  struct stat status;
  return fstat(descriptor, &status) == 0 && status.st_ino == inode ? status.st_size : -1;
}

bool read_at(int descriptor, Index offset, char* to, Index bytes) {
  return pread(descriptor, to, bytes, offset) == bytes;
}

#endif

}  // namespace graphrt
