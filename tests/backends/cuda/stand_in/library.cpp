// Loaded under the driver's name. It hands every driver call to driver.py, and runs a kernel's
// units as fibres. They take turns only when one must wait, so lanes drift as far apart as they can.
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <vector>

#include "units.h"

namespace {
enum State { READY, AT_LANES, AT_BARRIER, AT_TEAM, ENDED };
struct Unit {
  ucontext_t context;
  State state;
  unsigned lanes, word, words[32], team_size;
  unsigned long long team;
  unsigned long long copying;  // a bit for the open batch of copies, and then one for each that is older
  char stack[1 << 20];
};
struct Barrier { int bytes : 24, phase : 8; short pending, arrivals; };
struct BulkCopy { unsigned barrier, bytes; unsigned long long lands; };
std::vector<BulkCopy> bulk_copies;
unsigned long long now = 1;
unsigned shared_size, cube_size;
constexpr unsigned ROUND = 100000;  // nanoseconds, in which each unit has a turn
Unit* units = (Unit*)calloc(1024, sizeof(Unit));
ucontext_t scheduler;
void (*kernel)(void**);
void** parameters;
bool fibres, misused;

void pause_as(State state) {
  Unit& self = units[threadIdx.x];
  self.state = state;
  swapcontext(&self.context, &scheduler);
}

void start() {
  kernel(parameters);
  misused |= units[threadIdx.x].copying != 0;
  pause_as(ENDED);
}

Barrier& barrier_at(unsigned at) {
  touch_shared(at, 8);
  return *(Barrier*)(cube_memory + (misused ? 0 : at));
}

void settle(Barrier& barrier) {
  misused |= barrier.pending < 0;
  if (!barrier.pending && !barrier.bytes) barrier.phase ^= 1, barrier.pending = barrier.arrivals;
}

void land_copies() {
  while (!bulk_copies.empty() && bulk_copies[0].lands <= now) {
    Barrier& barrier = barrier_at(bulk_copies[0].barrier);
    barrier.bytes -= bulk_copies[0].bytes;
    settle(barrier);
    bulk_copies.erase(bulk_copies.begin());
  }
}

// A unit that has ended never comes, which is how a partial team shows.
void release_team(unsigned count, unsigned long long team, unsigned size) {
  unsigned come = 0, any = 0;
  for (unsigned i = 0; i < count; ++i)
    if (units[i].state == AT_TEAM && units[i].team == team) ++come, any |= units[i].word;
  for (unsigned i = 0; i < count && come == size; ++i)
    if (units[i].state == AT_TEAM && units[i].team == team) units[i].word = any, units[i].state = READY;
}

void release_lanes(Unit* plane, unsigned present, unsigned lanes) {
  unsigned words[32] = {};
  for (unsigned i = 0; i < 32; ++i) {
    if (!(lanes >> i & 1)) continue;
    if (i >= present) return;  // a mask that names a lane which does not exist
    if (plane[i].state == ENDED) continue;
    if (plane[i].state != AT_LANES || plane[i].lanes != lanes) return;
    words[i] = plane[i].word;
  }
  for (unsigned i = 0; i < 32; ++i)
    if (lanes >> i & 1 && plane[i].state != ENDED) {
      memcpy(plane[i].words, words, sizeof words);
      plane[i].state = READY;
    }
}

bool run_cube(unsigned count) {
  for (unsigned i = 0; i < count; ++i) {
    getcontext(&units[i].context);
    units[i].context.uc_stack = {units[i].stack, 0, sizeof units[i].stack};
    makecontext(&units[i].context, start, 0);
    units[i].state = READY, units[i].copying = 0;
  }
  bulk_copies.clear();
  for (bool backwards = false;; backwards = !backwards) {
    now += ROUND;
    land_copies();
    unsigned ran = 0, ended = 0, at_barrier = 0;
    for (unsigned turn = 0; turn < count; ++turn) {
      threadIdx.x = backwards ? count - 1 - turn : turn;
      Unit& unit = units[threadIdx.x];
      if (unit.state == READY) ++ran, swapcontext(&scheduler, &unit.context);
      ended += unit.state == ENDED;
      at_barrier += unit.state == AT_BARRIER;
    }
    if (ended == count || !ran || misused) return ended == count && bulk_copies.empty();
    for (unsigned i = 0; i < count; ++i) {
      if (units[i].state == AT_LANES) release_lanes(units + i / 32 * 32, count - i / 32 * 32, units[i].lanes);
      if (units[i].state == AT_TEAM) release_team(count, units[i].team, units[i].team_size);
      if (units[i].state == AT_BARRIER && ended + at_barrier == count) units[i].state = READY;
    }
  }
}
}  // namespace

extern "C" {
Dim threadIdx, blockIdx, gridDim;
char* cube_memory;
void* (*find_function)(const char*);

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, void*) {
  *function = find_function(name);
  return 0;
}

// With `--idle`, these stand for the calls of a warm launch, so that only our own time is left.
int idle_cuCtxGetCurrent(unsigned long long* out) { return *out = 0, 0; }
#define IDLE(name) int idle_##name() { return 0; }
IDLE(cuCtxPushCurrent) IDLE(cuCtxPopCurrent) IDLE(cuLaunchKernel) IDLE(cuTensorMapEncodeTiled)
IDLE(cuGraphLaunch) IDLE(cuGraphExecKernelNodeSetParams) IDLE(cuGraphExecMemsetNodeSetParams)

const unsigned* meet_lanes(unsigned lanes, unsigned word) {
  Unit& self = units[threadIdx.x];
  misused |= !(lanes >> threadIdx.x % 32 & 1);
  self.lanes = lanes, self.word = word;
  pause_as(AT_LANES);
  return self.words;
}

void meet_cube() { pause_as(AT_BARRIER); }
void let_others_run() { if (fibres) pause_as(READY); }

bool meet_team(unsigned long long key, unsigned count, bool yes) {
  Unit& self = units[threadIdx.x];
  self.team = key, self.team_size = count ? count : cube_size, self.word = yes;
  pause_as(AT_TEAM);
  return self.word;
}

unsigned long long nanoseconds() { return let_others_run(), now; }
void touch_shared(unsigned at, unsigned bytes) { misused |= at % 8 || at > shared_size || bytes > shared_size - at; }
void touch_chunk(unsigned at) { touch_shared(at, 16), misused |= at % 16; }
void commit_copies() { units[threadIdx.x].copying <<= 1; }
void await_copies(int pending) { units[threadIdx.x].copying &= (1ull << pending + 1) - 1; }

void start_copy(unsigned to, const void* from, unsigned bytes) {
  touch_chunk(to);
  misused |= bytes > 16 || (bytes && (size_t)from % 16);
  if (!misused) memset(cube_memory + to, 0, 16), memcpy(cube_memory + to, from, bytes);
  units[threadIdx.x].copying |= 1;
}

unsigned map_bytes[1 << 16];  // of each tensor map's box
void start_bulk_copy(unsigned to, const void* map, unsigned barrier) {
  const unsigned bytes = map_bytes[*(const unsigned short*)map];
  touch_shared(to, bytes);
  misused |= to % 1024 != 0;
  bulk_copies.push_back({barrier, bytes, now + 4 * ROUND});
}

void barrier_init(unsigned at, unsigned arrivals) { barrier_at(at) = {0, 0, (short)arrivals, (short)arrivals}; }
bool barrier_test(unsigned at, unsigned parity) { return let_others_run(), barrier_at(at).phase != (int)parity; }

void barrier_arrive(unsigned at, unsigned bytes) {
  Barrier& barrier = barrier_at(at);
  barrier.bytes += bytes, --barrier.pending;
  settle(barrier);
}

// Whether the launch ended with no deadlock, bad mask or partial team, no copy in flight, and no
// write past its shared memory.
bool run_launch(void (*entry)(void**), void** values, const unsigned* grid, unsigned count,
                unsigned shared_bytes, bool cooperates) {
  alignas(1024) static char memory[256 << 10];
  kernel = entry, parameters = values, fibres = cooperates, misused = false, cube_memory = memory;
  shared_size = shared_bytes, cube_size = count;
  gridDim = {grid[0], grid[1], grid[2]};
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        memset(memory, 0x7f, shared_bytes + 1);
        if (fibres) misused |= !run_cube(count);
        else for (threadIdx.x = 0; threadIdx.x < count; ++threadIdx.x) kernel(parameters);
        if (misused || memory[shared_bytes] != 0x7f) return false;
      }
  return true;
}
}
