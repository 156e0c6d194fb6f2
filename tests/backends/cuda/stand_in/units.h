// What a kernel that was compiled for the host shares with the stand-in's library.
struct Dim { unsigned x, y, z; };
extern "C" {
extern Dim threadIdx, blockIdx, gridDim;
extern char* cube_memory;
// Waits for the lanes of a mask that have not ended. Gives each one's word, and 0 for the others.
const unsigned* meet_lanes(unsigned lanes, unsigned word);
void meet_cube();
void let_others_run();
}
