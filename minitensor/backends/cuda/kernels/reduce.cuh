// The `reduce` op, and the fold that it shares with thin matrix products.

constexpr int FOLD_RUN = 256;  // terms that a thread combines before they join its total

// For each of `outputs` outputs, combines term(output, 0) ... term(output, n - 1), and calls
// finish(output, total). `identity` is the value that `combine` ignores.
//
// A block takes a few outputs at a time and gives each several lanes, which then meet in a tree. So the work
// stays parallel with one output, and the order of combining depends on the shapes and THREADS alone.
// Neighbouring threads take neighbouring addresses: one output's terms if those are contiguous, and
// otherwise neighbouring outputs.
template <class Value, class Term, class Combine, class Finish>
__device__ inline void fold(Task task, void* scratch, i64 outputs, i64 n, bool terms_are_contiguous,
                            Value identity, Term term, Combine combine, Finish finish) {
  int lanes = terms_are_contiguous ? WARP : THREADS / WARP;  // plan.py counts the parts by the same rule
  while (lanes < THREADS && THREADS / (2 * lanes) >= outputs) lanes *= 2;
  int at_once = THREADS / lanes;  // outputs
  int thread = threadIdx.x;
  int lane = terms_are_contiguous ? thread % lanes : thread / at_once;
  int own_output = terms_are_contiguous ? thread / lanes : thread % at_once;
  int lane_step = terms_are_contiguous ? 1 : at_once;  // from a thread to the next lane of its output
  Value* partial = static_cast<Value*>(scratch);

  for (i64 first = i64(task.part) * at_once; first < outputs; first += i64(task.parts) * at_once) {
    i64 output = first + own_output;
    Value total = identity;
    i64 i = lane;
    while (output < outputs && i < n) {
      Value run = identity;  // two levels keep float32's rounding small
      for (int taken = 0; taken < FOLD_RUN && i < n; ++taken) {
        run = combine(run, term(output, i));
        i += lanes;
      }
      total = combine(total, run);
    }
    partial[thread] = total;
    for (int half = lanes / 2; half > 0; half /= 2) {
      __syncthreads();
      if (lane < half) partial[thread] = combine(partial[thread], partial[thread + half * lane_step]);
    }
    if (lane == 0 && output < outputs) finish(output, partial[thread]);
    __syncthreads();  // before the next outputs overwrite what the last round read
  }
}

// An element that may be the largest or the smallest.
template <class T> struct Candidate {
  T value;
  i64 position;  // -1 for none
};

// As in NumPy, the first NaN wins, and so does the first of equals.
template <class T> __device__ inline Candidate<T> better(Candidate<T> a, Candidate<T> b, bool wants_largest) {
  if (a.position < 0) return b;
  if (b.position < 0) return a;
  Candidate<T> earlier = a.position < b.position ? a : b;
  Candidate<T> later = a.position < b.position ? b : a;
  if (is_nan(earlier.value)) return earlier;
  if (is_nan(later.value)) return later;
  bool later_wins = wants_largest ? later.value > earlier.value : later.value < earlier.value;
  return later_wins ? later : earlier;
}

template <class T> __device__ inline void reduce(const Instruction& op, Task task, void* scratch) {
  const Operand& out = op.operands[0];     // (outer, inner)
  const Operand& source = op.operands[1];  // (outer, n, inner)
  i64 n = source.shape[1];
  i64 inner = source.shape[2];
  T* x = elements<T>(source);
  auto element = [=](i64 output, i64 i) {
    if (inner == 1) return x[output * n + i];
    return x[(output / inner * n + i) * inner + output % inner];
  };

  if (op.function == REDUCE_SUM) {
    auto add = [](T a, T b) { return a + b; };
    auto store_sum = [&](i64 output, T total) { elements<T>(out)[output] = total; };
    fold(task, scratch, out.size, n, inner == 1, T(0), element, add, store_sum);
    return;
  }
  bool wants_largest = op.function == REDUCE_MAX || op.function == REDUCE_ARGMAX;
  auto candidate = [=](i64 output, i64 i) { return Candidate<T>{element(output, i), i}; };
  auto choose = [=](Candidate<T> a, Candidate<T> b) { return better(a, b, wants_largest); };
  auto store_best = [&](i64 output, Candidate<T> best) {
    if (op.function == REDUCE_MAX || op.function == REDUCE_MIN) elements<T>(out)[output] = best.value;
    else elements<i64>(out)[output] = best.position;
  };
  fold(task, scratch, out.size, n, inner == 1, Candidate<T>{T(0), -1}, candidate, choose, store_best);
}
