// Gives a CPU build of torch one device, CUDA or PrivateUse1, whose memory is the host's.
//
// A kernel of the device runs torch's CPU kernel on *twins*: CPU tensors over the same memory.
// shim.py has the other end of each struct and function that is exported here.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/RNN.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_cudnn_rnn_ops.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <span>

// Their header includes all of ATen, which would double the build's time.
namespace at::autocast {
ScalarType get_autocast_dtype(DeviceType);
Tensor cached_cast(ScalarType, const Tensor&, DeviceType);
}  // namespace at::autocast

using namespace c10;
using at::Tensor;
using Stack = std::vector<IValue>;

struct State {
  int64_t computes = 1, capturing = 0, memory_limit = int64_t(80) << 30;
  int64_t allocated = 0, allocations = 0, synchronizations = 0, sync_debug_mode = 0;
};

struct Operator {
  bool launches_nothing, always_waits, takes_host_scalars, takes_host_tensors, misrounds;
  int64_t launches, waits;
};

// The bytes of the blocks that were allocated from number `since` on.
struct Watch {
  int64_t since, alive, peak;
};

extern "C" {
State state;
}

namespace {

Device card(kCPU);

void host_waits(const std::string& what, int64_t& counter) {
  TORCH_CHECK(!state.capturing, "operation not permitted when stream is capturing: ", what,
              " makes the host wait");
  TORCH_CHECK(state.sync_debug_mode != 2, "called a synchronizing operation: ", what);
  counter++;
}

// Memory

struct Block {
  char* data;
  int64_t bytes, number;
  DataPtr adopted;
  std::string before_capture;
};

constexpr int64_t kMappedBytes = 1 << 20;
auto& memory_lock = *new std::mutex;
auto& blocks = *new std::map<int64_t, Block*>;
auto& watches = *new std::vector<Watch*>;

void account(const Block& block, int64_t bytes) {
  state.allocated += bytes;
  for (Watch* watch : watches)
    if (block.number >= watch->since) watch->peak = std::max(watch->peak, watch->alive += bytes);
}

void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  std::lock_guard guard(memory_lock);
  blocks.erase(block->number);
  account(*block, -block->bytes);
  if (block->adopted) return;
  block->bytes < kMappedBytes ? free(block->data) : void(munmap(block->data, block->bytes));
}

// New memory, or else that of a CPU kernel's result. Large blocks cost nothing until touched.
DataPtr device_memory(int64_t bytes, DataPtr adopted = {}) {
  if (!bytes) return {nullptr, card};
  std::lock_guard guard(memory_lock);
  TORCH_CHECK_WITH(OutOfMemoryError, bytes <= state.memory_limit - state.allocated,
                   DeviceTypeName(card.type()), " out of memory. Tried to allocate ", bytes,
                   " bytes, with ", state.allocated, " of ", state.memory_limit, " in use.");
  void* data = adopted.get();
  if (!data && bytes >= kMappedBytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    TORCH_CHECK(data != MAP_FAILED, "the host cannot map ", bytes, " bytes");
  } else if (!data) {
    TORCH_CHECK(!posix_memalign(&data, 64, bytes));
    memset(data, state.computes ? 0xFF : 0, bytes);  // NaN, or an index that is in range
  }
  auto* block = new Block{static_cast<char*>(data), bytes, state.allocations++, std::move(adopted)};
  account(*(blocks[block->number] = block), bytes);
  return {data, block, release, card};
}

struct DeviceMemory : Allocator{DataPtr allocate(size_t bytes) override{return device_memory(bytes);
}  // namespace
void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
}
&allocator = *new DeviceMemory;

auto& pinned_sizes = *new std::map<const void*, size_t, std::greater<>>;

struct PinnedMemory
    : DeviceMemory{DataPtr allocate(size_t bytes) override{std::lock_guard guard(memory_lock);
void* data = malloc(bytes + 1);
pinned_sizes[data] = bytes;
auto unpin = [](void* data) {
  std::lock_guard guard(memory_lock);
  pinned_sizes.erase(data);
  free(data);
};
return {data, data, unpin, kCPU};
}
}
&pinned_allocator = *new PinnedMemory;

bool is_pinned(const void* data) {
  std::lock_guard guard(memory_lock);
  auto below = pinned_sizes.lower_bound(data);
  return below != pinned_sizes.end() && data <= (const char*)below->first + below->second;
}

// The generator. As on CUDA, its state is a seed and an offset.

struct Counter : GeneratorImpl {
  uint64_t words[2] = {default_rng_seed_val, 0};

  Counter() : GeneratorImpl(card, DispatchKeySet(computeDispatchKey({}, {}, card))) {}
  void set_current_seed(uint64_t seed) override { words[0] = seed, words[1] = 0; }
  uint64_t current_seed() const override { return words[0]; }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    words[1] = offset;
  }
  uint64_t get_offset() const override { return words[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return words[0];
  }
  void set_state(const TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof words, "RNG state is wrong size");
    memcpy(words, bytes.data(), sizeof words);
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof words}, kByte);
    memcpy(bytes.data_ptr(), words, sizeof words);
    return bytes.getIntrusivePtr();
  }
  Counter* clone_impl() const override {
    auto* clone = new Counter;
    memcpy(clone->words, words, sizeof words);
    return clone;
  }
};

// The first generator that is made.
auto& default_generator = *new at::Generator;

// While it lives, the CPU's default generator draws the numbers of a device's.
struct Drawing {
  Counter& counter;
  at::CPUGeneratorImpl& host = *at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
  intrusive_ptr<TensorImpl> saved = host.get_state();
  uint64_t seed =
      (~counter.words[0] * 0x9E3779B97F4A7C15 + counter.words[1]) * 0xD1342543DE82EF95 >> 32;

  explicit Drawing(const at::Generator& generator) : counter(*generator.get<Counter>()) {
    host.set_current_seed(seed);
  }
  ~Drawing() {
    if (host.random() != at::mt19937(seed)()) counter.words[1] += 4;
    host.set_state(*saved);
  }
};

// Streams, events and hooks. All work is done by the time it has been queued.

thread_local StreamId current_stream = 0;

struct Guard : impl::DeviceGuardImplInterface {
  static Stream stream(StreamId id) { return Stream(Stream::UNSAFE, card, id); }
  static void synchronize() { host_waits("synchronize", state.synchronizations); }

  DeviceType type() const override { return card.type(); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return card; }
  void setDevice(Device to) const override {
    TORCH_CHECK(to.index() < 1, "invalid device ordinal");
  }
  void uncheckedSetDevice(Device) const noexcept override {}
  Device exchangeDevice(Device to) const override { return setDevice(to), card; }
  Stream getStream(Device) const override { return stream(current_stream); }
  Stream getDefaultStream(Device) const override { return stream(0); }
  Stream getNewStream(Device, int) const override {
    static std::atomic<StreamId> streams;
    return stream(++streams);
  }
  Stream getStreamFromGlobalPool(Device on, bool) const override { return getNewStream(on, 0); }
  Stream exchangeStream(Stream to) const override {
    return stream(std::exchange(current_stream, to.id()));
  }
  bool isStreamCapturing(const Stream&) const { return state.capturing; }
  void record(void** event, const Stream&, DeviceIndex, EventFlag) const override {
    *event = &state;
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }
  void synchronizeEvent(void*) const override { synchronize(); }
  void synchronizeStream(const Stream&) const override { synchronize(); }
  void synchronizeDevice(DeviceIndex) const override { synchronize(); }
};

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Device getDeviceFromPtr(void*) const override { return card; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator; }
  at::Generator getNewGenerator(DeviceIndex) const override {
    auto made = at::make_generator<Counter>();
    if (!default_generator.defined()) default_generator = made;
    return made;
  }
};

struct CudaHooks : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
  bool hasCuDNN() const override { return true; }
  bool compiledWithCuDNN() const override { return true; }
  long versionCuDNN() const override { return 91000; }
  long versionRuntimeCuDNN() const { return 91000; }
  bool supportsDilatedConvolutionWithCuDNN() const override { return true; }
  bool supportsDepthwiseConvolutionWithCuDNN() const override { return true; }
  bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return true; }
  bool supportsBFloat16RNNWithCuDNN() const { return true; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
  int getNumGPUs() const override { return 1; }
};

// Kernels

// The value with `change` applied to each tensor in it.
IValue map_tensors(const IValue& value, function_ref<Tensor(const Tensor&)> change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

void each_tensor(const IValue& value, function_ref<void(const Tensor&)> visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef()) each_tensor(item, visit);
}

bool is_written(const Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

bool is_float(const Tensor& x) { return x.is_floating_point() || x.is_complex(); }

// A tensor with the layout of `model`, on the device of the storage.
Tensor over(Storage storage, const Tensor& model) {
  DispatchKeySet keys(computeDispatchKey({}, {}, storage.device()));
  Tensor x = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, model.dtype());
  x.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                 model.storage_offset());
  x._set_conj(model.is_conj());
  x._set_neg(model.is_neg());
  return x;
}

Storage storage_of(size_t bytes, DataPtr data, Allocator* resizer) {
  return Storage(Storage::use_byte_size_t(), bytes, std::move(data), resizer, true);
}

// The twins of one call. Tensors that are one, or share a storage, have twins that do.
struct Twins {
  Device on;
  std::vector<std::pair<Tensor, Tensor>> pairs;

  Tensor of(const Tensor& x) {
    if (x.device() != card) return x;
    Storage storage;
    for (auto& [real, twin] : pairs) {
      if (real.is_same(x)) return twin;
      if (real.storage().is_alias_of(x.storage())) storage = twin.storage();
    }
    if (!storage) {
      auto drop = [](void* kept) { delete static_cast<Storage*>(kept); };
      DataPtr data(x.storage().mutable_data(), new Storage(x.storage()), drop, on);
      storage = storage_of(x.storage().nbytes(), std::move(data), GetAllocator(on.type()));
    }
    return pairs.emplace_back(x, over(storage, x)).second;
  }

  Stack of(const Stack& arguments) {
    Stack twins;
    for (const IValue& x : arguments)
      twins.push_back(x.isDevice() ? on : map_tensors(x, [&](auto& x) { return of(x); }));
    return twins;
  }

  // A kernel may have resized its `out`.
  void update_layouts() {
    for (auto& [real, twin] : pairs) {
      const Storage &ours = real.storage(), &theirs = twin.storage();
      if (theirs.nbytes() > ours.nbytes()) {
        ours.set_data_ptr_noswap(device_memory(theirs.nbytes()));
        ours.set_nbytes(theirs.nbytes());
        memcpy(ours.mutable_data(), theirs.data(), theirs.nbytes());
      }
      if (real.sizes() != twin.sizes() || real.strides() != twin.strides())
        real.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides());
    }
  }

  Tensor on_device(const Tensor& result) {
    for (auto& [real, twin] : pairs) {
      if (twin.is_same(result)) return real;
      if (twin.storage().is_alias_of(result.storage())) return over(real.storage(), result);
    }
    size_t bytes = result.storage().nbytes();
    DataPtr adopted;
    if (result.is_cpu()) {
      auto drop = [](void* kept) { delete static_cast<Storage*>(kept); };
      adopted = {result.storage().mutable_data(), new Storage(result.storage()), drop, kCPU};
    }
    return over(storage_of(bytes, device_memory(bytes, std::move(adopted)), &allocator), result);
  }
};

// Calls that a kernel makes go straight to `key`, so no mode, autocast or override sees them.
struct Within : impl::ForceDispatchKeyGuard {
  explicit Within(DispatchKey key)
      : ForceDispatchKeyGuard(DispatchKeySet(key), autograd_dispatch_keyset_with_ADInplaceOrView |
                                                       autocast_dispatch_keyset) {}
};

// Changes the last bit of each value that does not look exact.
template <class Bits>
void misround(Bits* data, IntArrayRef sizes, IntArrayRef strides) {
  if (sizes.empty()) return void(*data ^= (*data & 6) != 0);
  for (int64_t k = 0; k < sizes[0]; k++)
    misround(data + k * strides[0], sizes.slice(1), strides.slice(1));
}

void misround(const Tensor& x) {
  if (!x.is_floating_point()) return;
  if (x.itemsize() == 2) misround(static_cast<uint16_t*>(x.data_ptr()), x.sizes(), x.strides());
  if (x.itemsize() == 4) misround(static_cast<uint32_t*>(x.data_ptr()), x.sizes(), x.strides());
  if (x.itemsize() == 8) misround(static_cast<uint64_t*>(x.data_ptr()), x.sizes(), x.strides());
}

// A key that no tensor here has. Its kernels take CPU tensors, and replace the CPU's.
constexpr DispatchKey kOnHost = DispatchKey::IPU;

// Runs the CPU's kernel, and replaces the arguments with the results.
void compute(const OperatorHandle& op, bool misrounds, Stack& stack) {
  Within within(DispatchKey::CPU);
  std::optional<Drawing> drawing;
  for (IValue& x : stack)
    if (x.isGenerator()) drawing.emplace(std::exchange(x, IValue()).toGenerator());
  if (!drawing && op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(default_generator);
  Stack written;
  for (size_t k = 0; misrounds && k < stack.size(); k++)
    if (is_written(op.schema().arguments()[k])) written.push_back(stack[k]);
  op.hasKernelForDispatchKey(kOnHost) ? op.callBoxedForDispatchKey(kOnHost, stack)
                                      : op.callBoxed(stack);
  if (misrounds)
    for (const IValue& x : written.empty() ? stack : written)
      each_tensor(x, [](auto& x) { misround(x); });
}

// Gives the results without their values, if they are floats and computing them would take long.
bool skip(const OperatorHandle& op, Stack& stack) {
  bool large = false, floats = false, only_floats = true;
  Stack written;
  for (size_t k = 0; k < stack.size(); k++) {
    bool writes = is_written(op.schema().arguments()[k]);
    if (writes) written.push_back(stack[k]);
    each_tensor(stack[k], [&](const Tensor& x) {
      large |= x.numel() > 1 << 16, floats |= is_float(x);
      only_floats &= !writes || (is_float(x) && x.numel());
    });
  }
  if (!large || !floats || !only_floats) return false;
  if (size_t returns = op.schema().returns().size(); !written.empty()) {
    if (returns && returns != written.size()) return false;
    stack = returns ? written : Stack();
    return true;
  }
  Twins twins{kMeta};
  Stack results = twins.of(stack);
  try {
    Within within(DispatchKey::Meta);
    op.callBoxed(results);
  } catch (const std::exception&) {  // the CPU's kernel knows better
    return false;
  }
  if (results.empty() || !results[0].isTensor() || !is_float(results[0].toTensor())) return false;
  for (IValue& x : results) x = map_tensors(x, [&](auto& x) { return twins.on_device(x); });
  stack = results;
  return true;
}

// Raises as a card does for operands on the host, and tells whether the host must wait.
bool check(const OperatorHandle& op, const Operator& traits, const Stack& stack) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_") {
    const Tensor &to = stack[0].toTensor(), &from = stack[1].toTensor();
    if (to.device() == from.device() || !to.numel()) return false;
    bool pageable = !is_pinned((to.is_cpu() ? to : from).storage().data());
    return !stack[2].toBool() || (pageable && (to.is_cpu() || state.capturing));
  }
  bool waits = traits.always_waits || (name == "aten::repeat_interleave" && stack[1].isNone());
  bool puts = name.find("index_put") != name.npos, indexes = puts || name == "aten::index";
  int masks = 0, indices = 0;
  for (size_t k = 0; k < stack.size(); k++) {
    const Argument& argument = op.schema().arguments()[k];
    each_tensor(stack[k], [&](const Tensor& x) {
      if (x.is_cpu() && !x.unsafeGetTensorImpl()->is_wrapped_number())
        TORCH_CHECK(traits.takes_host_tensors || (indexes && k == 1) ||
                        (traits.takes_host_scalars && !x.dim() && !is_written(argument)),
                    "Expected all tensors to be on the same device, but ", name, " got ",
                    argument.name(), " on cpu, and others on ", card);
      if (indexes && k == 1) indices++, masks += x.scalar_type() == kBool, waits |= x.is_cpu();
    });
  }
  // A value from the host is copied, unless the call is a masked_fill_.
  if (puts && stack[2].toTensor().is_cpu())
    return waits || masks != 1 || indices != 1 || stack[3].toBool();
  for (const IValue& x : stack)
    if (x.isGenerator())
      TORCH_CHECK(x.toGenerator().device().type() == card.type(), "Expected a '", card.type(),
                  "' device type for generator but found '", x.toGenerator().device().type(), "'");
  return waits || masks;
}

// A captured call. It holds twins, so it keeps their memory and sees no later change of layout.
struct Node {
  OperatorHandle op;
  bool misrounds;
  Stack arguments, results;
};

auto& nodes = *new std::vector<Node>;
auto& operators = *new std::unordered_map<OperatorName, Operator*>;

void capture(const OperatorHandle& op, bool misrounds, const Stack& arguments,
             const Stack& results) {
  Within within(DispatchKey::CPU);
  Stack frozen;  // a number from the host goes into the graph by value
  for (const IValue& x : arguments)
    frozen.push_back(map_tensors(x, [](const Tensor& x) {
      if (!x.is_cpu() || x.dim() || is_pinned(x.storage().data())) return x;
      Tensor copy = x.clone();
      copy.unsafeGetTensorImpl()->set_wrapped_number(x.unsafeGetTensorImpl()->is_wrapped_number());
      return copy;
    }));
  Twins twins{kCPU};
  nodes.push_back({op, misrounds, twins.of(frozen), twins.of(results)});
}

void kernel(const OperatorHandle& op, Stack* whole) {
  Operator& traits = *operators.at(op.operator_name());
  // These only make views or change a layout, for which the CPU's kernel serves any device.
  if (traits.launches_nothing) return op.callBoxedForDispatchKey(DispatchKey::CPU, *whole);
  const Stack arguments = torch::jit::pop(*whole, op.schema().arguments().size());
  if (check(op, traits, arguments)) host_waits(op.schema().name(), traits.waits);
  bool copies = op.schema().name() == "aten::copy_", misrounds = traits.misrounds;
  if (copies) {
    const Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
    misrounds &= to.device() == from.device() && to.dtype() != from.dtype();
  }
  if (misrounds && op.schema().name() == "aten::_foreach_copy_")
    misrounds =
        arguments[0].toTensorVector()[0].dtype() != arguments[1].toTensorVector()[0].dtype();
  if (op.schema().name().starts_with("aten::nll_loss")) {
    // Unreduced, or backward without a mean, an element is one product.
    const auto reduction = arguments[*op.schema().argumentIndexWithName("reduction")].toInt();
    misrounds &= op.schema().name().ends_with("backward") ? reduction == 1 : reduction != 0;
  }
  Stack stack = arguments;
  if (state.computes || !skip(op, stack)) {
    Twins twins{kCPU};
    compute(op, misrounds, stack = twins.of(arguments));
    twins.update_layouts();
    for (IValue& x : stack)
      x = copies ? arguments[0] : map_tensors(x, [&](auto& x) { return twins.on_device(x); });
  }
  if (state.capturing) capture(op, misrounds, arguments, stack);
  traits.launches += op.schema().name() != "aten::_local_scalar_dense";
  whole->insert(whole->end(), stack.begin(), stack.end());
}

void empty(const OperatorHandle& op, Stack* whole) {
  Stack x = torch::jit::pop(*whole, 6);
  bool strided = op.schema().name() == "aten::empty_strided";
  Guard().setDevice(x[3 + strided].toOptional<Device>().value_or(card));
  ScalarType dtype = dtype_or_default(x[1 + strided].toOptional<ScalarType>());
  DispatchKeySet keys(computeDispatchKey(dtype, {}, card));
  whole->push_back(Tensor(strided
                              ? at::detail::empty_strided_generic(
                                    x[0].toIntVector(), x[1].toIntVector(), &allocator, keys, dtype)
                              : at::detail::empty_generic(x[0].toIntVector(), &allocator, keys,
                                                          dtype, x[5].toOptional<MemoryFormat>())));
}

// Autocast, for the operators to which only a device's own library gives it

enum Policy { kLower, kWide, kWideResult, kWidest };
auto& policies = *new std::unordered_map<OperatorName, Policy>;

DispatchKey autocast_key() {
  return card.is_cuda() ? DispatchKey::AutocastCUDA : DispatchKey::AutocastPrivateUse1;
}

void autocast(const OperatorHandle& op, Stack* stack) {
  impl::ExcludeDispatchKeyGuard once(autocast_key());
  auto is_eligible = [](const Tensor& x) {
    return x.device() == card && x.is_floating_point() && x.scalar_type() != kDouble;
  };
  Policy policy = policies.at(op.operator_name());
  std::span arguments = std::span(*stack).last(op.schema().arguments().size());
  if (policy == kWideResult) {
    IValue& dtype = arguments[*op.schema().argumentIndexWithName("dtype")];
    if (dtype.isNone() && is_eligible(arguments[0].toTensor())) dtype = kFloat;
    return op.callBoxed(stack);
  }
  ScalarType to = policy == kWide ? kFloat : at::autocast::get_autocast_dtype(card.type());
  if (policy == kWidest)
    for (const IValue& x : arguments)
      each_tensor(x,
                  [&](auto& x) { to = is_eligible(x) && x.scalar_type() == kFloat ? kFloat : to; });
  for (IValue& x : arguments)
    x = map_tensors(x, [&](auto& x) { return at::autocast::cached_cast(to, x, card.type()); });
  op.callBoxed(stack);
}

// The functions that torch's composites call directly

int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>& mask, double dropout, bool causal,
                         std::optional<double> scale, bool grouped) {
  Stack stack{query, key, value, mask, dropout, causal, scale, grouped};
  Dispatcher::singleton()
      .findSchemaOrThrow("aten::_fused_sdp_choice", "")
      .callBoxedForDispatchKey(computeDispatchKey({}, {}, card), stack);
  return stack[0].toInt();
}

auto cudnn_rnn(int mode, const Tensor& x, const Tensor& sizes, at::TensorList state,
               at::TensorList weights, bool biased, int64_t layers, double dropout, bool train,
               bool both_ways, bool batch_first) {
  int64_t hidden = state.back().size(2), projected = state[0].size(2);
  std::vector<SymInt> batches;
  for (int k = 0; sizes.defined() && k < sizes.numel(); k++)
    batches.push_back(sizes.data_ptr<int64_t>()[k]);
  return at::_ops::_cudnn_rnn::call(x, weights, weights.size() / layers / (1 + both_ways), {},
                                    state[0], state.size() > 1 ? state[1] : Tensor(), mode, hidden,
                                    projected == hidden ? 0 : projected, layers, batch_first,
                                    dropout, train, both_ways, batches, {});
}

template <int mode>
void use_cudnn(auto& padded, auto& packed) {
  padded.set_cuda_dispatch_ptr([](Tensor& y, Tensor& h, const Tensor& x, const Tensor& state,
                                  auto... rest) {
    std::tie(y, h, std::ignore, std::ignore, std::ignore) = cudnn_rnn(mode, x, {}, state, rest...);
  });
  packed.set_cuda_dispatch_ptr([](Tensor& y, Tensor& h, const Tensor& x, const Tensor& sizes,
                                  const Tensor& state, auto... rest) {
    std::tie(y, h, std::ignore, std::ignore, std::ignore) =
        cudnn_rnn(mode, x, sizes, state, rest..., false);
  });
}

void use_cudnn() {
  using namespace at::native;
  use_cudnn<0>(rnn_relu_cudnn_stub, rnn_relu_packed_cudnn_stub);
  use_cudnn<1>(rnn_tanh_cudnn_stub, rnn_tanh_packed_cudnn_stub);
  use_cudnn<3>(gru_cudnn_stub, gru_packed_cudnn_stub);
  lstm_cudnn_stub.set_cuda_dispatch_ptr(
      [](Tensor& y, Tensor& h, Tensor& c, const Tensor& x, auto... rest) {
        std::tie(y, h, c, std::ignore, std::ignore) = cudnn_rnn(2, x, {}, rest...);
      });
  lstm_packed_cudnn_stub.set_cuda_dispatch_ptr(
      [](Tensor& y, Tensor& h, Tensor& c, const Tensor& x, const Tensor& sizes, auto... rest) {
        std::tie(y, h, c, std::ignore, std::ignore) = cudnn_rnn(2, x, sizes, rest..., false);
      });
}

void register_kernel(const OperatorName& name, KernelFunction function,
                     DispatchKey key = computeDispatchKey({}, {}, card)) {
  new auto(Dispatcher::singleton().registerImpl(name, key, std::move(function), {}, nullptr,
                                                "stand-in"));
}

}  // namespace

extern "C" {

// For CUDA, this must come before torch's first question about it.
void install(bool cuda) {
  card = Device(cuda ? kCUDA : kPrivateUse1, 0);
  impl::DeviceGuardImplRegistrar(card.type(), new Guard);
  SetAllocator(card.type(), &allocator);
  if (cuda) {
    at::CUDAHooksRegistry()->Register("CUDAHooks",
                                      [](auto) { return std::make_unique<CudaHooks>(); });
    at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
    use_cudnn();
  } else {
    at::RegisterPrivateUse1HooksInterface(new Hooks<at::PrivateUse1HooksInterface>);
    at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
  }
  register_kernel({"aten::empty", "memory_format"}, KernelFunction::makeFromBoxedFunction<empty>());
  register_kernel({"aten::empty_strided", ""}, KernelFunction::makeFromBoxedFunction<empty>());
}

void add_operator(const char* name, const char* overload, Operator* traits) {
  operators[{name, overload}] = traits;
  register_kernel({name, overload}, KernelFunction::makeFromBoxedFunction<kernel>());
}

// For a function that torch shares between the CPU and CUDA, and that only calls other operators.
void add_shared(const char* name, const char* overload, const char* layout) {
  struct AsOnCpu : OperatorKernel {
    DispatchKey key;
    explicit AsOnCpu(DispatchKey key) : key(key) {}
    void operator()(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
      op.callBoxedForDispatchKey(key, *stack);
    }
  };
  auto functor = std::make_unique<AsOnCpu>(parseDispatchKey(std::string(layout) + "CPU"));
  register_kernel({name, overload}, KernelFunction::makeFromBoxedFunctor(std::move(functor)),
                  parseDispatchKey(std::string(layout) + "CUDA"));
}

void add_autocast(const char* name, const char* overload, Policy policy) {
  policies[{name, overload}] = policy;
  register_kernel({name, overload}, KernelFunction::makeFromBoxedFunction<autocast>(),
                  autocast_key());
}

void set_watching(Watch* watch, bool on) {
  std::lock_guard guard(memory_lock);
  on ? watches.push_back(watch) : void(std::erase(watches, watch));
}

// A card runs nothing while it captures. This one does, and takes it back at the end: older
// memory gets its values again, and newer memory is filled with NaN.
void set_capturing(bool on) {
  std::lock_guard guard(memory_lock);
  state.capturing = on;
  if (!state.computes) return;
  for (auto& [number, block] : blocks) {
    std::string before = std::exchange(block->before_capture, {});
    if (on)
      block->before_capture.assign(block->data, block->bytes);
    else
      before.empty() ? memset(block->data, 0xFF, block->bytes)
                     : memcpy(block->data, before.data(), block->bytes);
  }
}

int captured_nodes() { return nodes.size(); }

// Null, or the message of an error.
const char* replay(int first, int stop) try {
  for (int k = first; k < stop; k++) {
    Stack stack = nodes[k].arguments;
    compute(nodes[k].op, nodes[k].misrounds, stack);
    Within within(DispatchKey::CPU);
    std::vector<Tensor> fresh;
    for (const IValue& x : stack) each_tensor(x, [&](auto& x) { fresh.push_back(x); });
    auto next = fresh.begin();
    for (const IValue& x : nodes[k].results) each_tensor(x, [&](auto& x) { x.copy_(*next++); });
  }
  return nullptr;
} catch (const std::exception& error) {
  return strdup(error.what());
}

void drop_nodes(int first, int stop) {
  for (int k = first; k < stop; k++) nodes[k].arguments = nodes[k].results = {};
}
}
