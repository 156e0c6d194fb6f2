// Loaded under the driver's name. It hands every driver call to driver.py, and runs a kernel's
// units as fibres. They take turns only when one must wait, so lanes drift as far apart as they can.
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "units.h"

namespace {
enum State { READY, AT_LANES, AT_BARRIER, ENDED };
struct Unit { ucontext_t context; State state; unsigned lanes, word, words[32]; char stack[1 << 20]; };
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
  pause_as(ENDED);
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
    units[i].state = READY;
  }
  for (bool backwards = false;; backwards = !backwards) {
    unsigned ran = 0, ended = 0, at_barrier = 0;
    for (unsigned turn = 0; turn < count; ++turn) {
      threadIdx.x = backwards ? count - 1 - turn : turn;
      Unit& unit = units[threadIdx.x];
      if (unit.state == READY) ++ran, swapcontext(&scheduler, &unit.context);
      ended += unit.state == ENDED;
      at_barrier += unit.state == AT_BARRIER;
    }
    if (ended == count || !ran) return ended == count;
    for (unsigned i = 0; i < count; ++i) {
      if (units[i].state == AT_LANES) release_lanes(units + i / 32 * 32, count - i / 32 * 32, units[i].lanes);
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

// Whether the launch ended with no deadlock, no bad mask and no write past its shared memory.
bool run_launch(void (*entry)(void**), void** values, const unsigned* grid, unsigned count,
                unsigned shared_bytes, bool cooperates) {
  alignas(1024) static char memory[256 << 10];
  kernel = entry, parameters = values, fibres = cooperates, misused = false, cube_memory = memory;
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
