// Lets a CPU build of torch hold "cuda:0" tensors, whose bytes lie in host memory.
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>

using namespace c10;

static const Device kDevice(kCUDA, 0);

// One device with one stream, on which all work is always done.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, kDevice); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream getNewStream(Device d, int) const override { return getStream(d); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getStream(d); }
  Stream exchangeStream(Stream) const override { return getStream(kDevice); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool isPinnedPtr(const void*) const override { return true; }  // DDP asserts it.
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

static std::atomic<int64_t> allocated_bytes{0}, peak_bytes{0};

// Device memory: a host storage, counted for as long as the device holds it.
struct Block {
  Storage host;
  int64_t bytes;
  explicit Block(const Storage& storage) : host(storage), bytes(storage.nbytes()) {
    peak_bytes = std::max(peak_bytes.load(), allocated_bytes += bytes);
  }
  ~Block() { allocated_bytes -= bytes; }
};

static DataPtr on_device(const Storage& host) {
  auto drop = [](void* block) { delete static_cast<Block*>(block); };
  return {host.mutable_data(), new Block(host), drop, kDevice};
}

struct SimulatedAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    return on_device(Storage(Storage::use_byte_size_t(), bytes, GetCPUAllocator(), true));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};
static SimulatedAllocator allocator;
REGISTER_ALLOCATOR(kCUDA, &allocator)

static Storage& host_storage(const at::Tensor& tensor) {
  return static_cast<Block*>(tensor.storage().data_ptr().get_context())->host;
}

// A view of an input shares that input's storage. Anything else is a new allocation.
static Storage device_storage(const at::Tensor& host, at::TensorList inputs) {
  const auto& storage = host.storage();
  for (auto& input : inputs)
    if (host_storage(input).is_alias_of(storage) && input.storage().data() == storage.data())
      return input.storage();
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), on_device(storage), &allocator, true);
}

static void take_shape(const at::Tensor& tensor, const at::Tensor& like) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      like.sizes(), like.strides(), like.storage_offset());
}

static at::Tensor over(Storage storage, DispatchKey key, const at::Tensor& like) {
  auto tensor =
      at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  take_shape(tensor, like);
  return tensor;
}

static at::Tensor to_host(const at::Tensor& tensor) {
  return over(host_storage(tensor), DispatchKey::CPU, tensor);
}

static at::Tensor to_device(const at::Tensor& host, at::TensorList inputs) {
  return over(device_storage(host, inputs), DispatchKey::CUDA, host);
}

static void set_storage(const at::Tensor& tensor, Storage storage) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
}

// After an in-place kernel, which may have resized or reshaped the host's twin.
static void follow(const at::Tensor& tensor, const at::Tensor& host, at::TensorList inputs) {
  if (tensor.storage().data() != host.storage().data())
    set_storage(tensor, device_storage(host, inputs));
  if (tensor.sizes() != host.sizes() || tensor.strides() != host.strides() ||
      tensor.storage_offset() != host.storage_offset())
    take_shape(tensor, host);
}

extern "C" int64_t memory_allocated() { return allocated_bytes; }
extern "C" int64_t max_memory_allocated() { return peak_bytes; }
extern "C" void reset_peak_memory_stats() { peak_bytes = allocated_bytes.load(); }

TORCH_LIBRARY(sim, library) {
  library.def("to_host", to_host);
  library.def("to_device", to_device);
  library.def("follow", follow);
  library.def("set_storage", set_storage);
}
