// What a kernel that was compiled for the host shares with the stand-in's library.
struct Dim { unsigned x, y, z; };
extern "C" {
extern Dim threadIdx, blockIdx, gridDim;
extern char* cube_memory;
// Waits for the lanes of a mask that have not ended. Gives each one's word, and 0 for the others.
const unsigned* meet_lanes(unsigned lanes, unsigned word);
void meet_cube();
void let_others_run();
// Waits for so many units, or with 0 the whole cube, to come with this key. Gives whether any said yes.
bool meet_team(unsigned long long key, unsigned count, bool yes);
unsigned long long nanoseconds();
// The protocols of the primitives. Addresses are offsets in the cube's memory.
void touch_shared(unsigned at, unsigned bytes);
void touch_chunk(unsigned at);
void start_copy(unsigned to, const void* from, unsigned bytes);
void commit_copies();
void await_copies(int pending);
void start_bulk_copy(unsigned to, const void* map, unsigned barrier);
void barrier_init(unsigned at, unsigned arrivals);
void barrier_arrive(unsigned at, unsigned bytes);
bool barrier_test(unsigned at, unsigned parity);
}
