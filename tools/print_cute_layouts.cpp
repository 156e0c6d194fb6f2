// Prints the layouts of NVIDIA's CuTe headers that tests/tile/primitives compares ours with.
//
//   pip install --no-deps --target cutlass nvidia-cutlass==4.2.0.0
//   g++ -std=c++17 -w -Icutlass/cutlass_library/source/include -I$CUDA -I$CUDA/cccl \
//       tools/print_cute_layouts.cpp -o print_cute_layouts
//   ./print_cute_layouts tests/tile/primitives/cute_layouts.txt
//
// $CUDA is nvidia/cu13/include in site-packages. Each line is a name, a colon and numbers. The table
// goes to a file because on a host the headers print a complaint about shared addresses.

#include <cstdio>
#include <string>

#include <cute/tensor.hpp>
#include <cute/atom/copy_atom.hpp>
#include <cute/atom/mma_atom.hpp>

using namespace cute;
using std::string;
using std::to_string;

static FILE* table;
alignas(1024) static char memory[1 << 16];

template <class Value> void line(const string& name, int outer, int inner, Value value) {
  fprintf(table, "%s:", name.c_str());
  for (int i = 0; i < outer; ++i)
    for (int j = 0; j < inner; ++j) fprintf(table, " %lld", (long long)value(i, j));
  fprintf(table, "\n");
}

// By thread, and then by every `step`th value: the column-major index in the matrix.
template <class Layout> void fragments(const string& name, Layout layout, int step = 1) {
  line(name, size<0>(layout), size<1>(layout) / step,
       [&](int thread, int value) { return layout(thread, value * step) / step; });
}

template <class Instruction> void mma(const string& kind) {
  using Traits = MMA_Traits<Instruction>;
  fragments("mma " + kind + " lhs", typename Traits::ALayout{});
  fragments("mma " + kind + " rhs", typename Traits::BLayout{});
  fragments("mma " + kind + " sums", typename Traits::CLayout{});
}

// The left operand of a wgmma that takes it from registers.
template <class Instruction> void from_registers(const string& kind) {
  fragments("wgmma " + kind + " lhs", typename MMA_Traits<Instruction>::ALayout{});
}

// In 16-bit halves: those that each thread names, and those that it gets.
template <class Instruction> void ldmatrix(const string& name) {
  fragments(name + " named", typename Copy_Traits<Instruction>::SrcLayout{}, 16);
  fragments(name + " received", typename Copy_Traits<Instruction>::DstLayout{}, 16);
}

// A stage of 128 rows by 256 bytes of the sum, and wgmma operands in it.
template <class T, GMMA::Major major> void stage(const string& name) {
  constexpr int width = 128 / sizeof(T), depth = 32 / sizeof(T), chunk = 16 / sizeof(T);
  constexpr bool along_k = major == GMMA::Major::K;
  using Order = conditional_t<along_k, Step<_1, _2>, Step<_2, _1>>;
  auto layout =
      tile_to_shape(GMMA::Layout_SW128_Atom<T, major>{}, Shape<_128, Int<2 * width>>{}, Order{});
  auto whole = make_tensor(make_smem_ptr((T*)memory), layout);
  auto bytes = [](const T& element) { return (const char*)&element - memory; };

  // The chunks of the first 16 rows in memory.
  line("stage " + name, 16, 16, [&](int row, int column) {
    return bytes(along_k ? whole(row, column * chunk) : whole(column * chunk, row));
  });
  for (int step : {0, 1, 3, 6}) {
    auto part = local_tile(whole, Shape<_64, Int<depth>>{}, make_coord(1, step));
    auto both = local_tile(whole, Shape<_128, Int<depth>>{}, make_coord(0, step));
    const string at = name + " " + to_string(step);
    line("start " + at, 1, 1, [&](int, int) { return bytes(*raw_pointer_cast(part.data())); });
    line("descriptor " + at, 1, 1,
         [&](int, int) { return GMMA::make_gmma_desc<major>(both).desc_ & ~0x3fffull; });
    // Every 9th row, so that each row of a period and both panels are met.
    line("operand " + at, 15, 4,
         [&](int row, int i) { return bytes(both(9 * row, i * (depth - 1) / 3)); });
  }
}

int main(int, char** arguments) {
  table = fopen(arguments[1], "w");
  mma<SM80_16x8x16_F32F16F16F32_TN>("f16");
  mma<SM80_16x8x16_F32BF16BF16F32_TN>("bf16");
  mma<SM80_16x8x8_F32TF32TF32F32_TN>("tf32");
  mma<SM80_16x8x32_S32S8S8S32_TN>("i8");
  mma<SM89_16x8x32_F32E4M3E4M3F32_TN>("f8e4m3");
  mma<SM89_16x8x32_F32E5M2E5M2F32_TN>("f8e5m2");
  ldmatrix<SM75_U32x4_LDSM_N>("ldmatrix");
  ldmatrix<SM75_U16x8_LDSM_T>("ldmatrix transposed");
  using Group = SM90_64x16x16_F32BF16BF16_SS<GMMA::Major::K, GMMA::Major::K>;
  fragments("wgmma sums", MMA_Traits<Group>::CLayout{});
  from_registers<SM90_64x16x16_F32BF16BF16_RS<GMMA::Major::K, GMMA::Major::K>>("bf16");
  from_registers<SM90_64x16x8_F32TF32TF32_RS_TN<>>("tf32");
  from_registers<SM90_64x16x32_S32S8S8_RS_TN>("i8");
  from_registers<SM90_64x16x32_F32E4M3E4M3_RS_TN<>>("f8e4m3");
  stage<bfloat16_t, GMMA::Major::K>("bf16");
  stage<bfloat16_t, GMMA::Major::MN>("bf16 transposed");
  stage<tfloat32_t, GMMA::Major::K>("tf32");
  stage<int8_t, GMMA::Major::K>("i8");
  stage<float_e4m3_t, GMMA::Major::K>("f8e4m3");
  return fclose(table);
}
