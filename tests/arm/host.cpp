// Hosts the kernels in a program of their own, so that an emulator can run them. Calls arrive on standard
// input in the format that __init__.py describes.
#include <omp.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "kernel.h"

namespace apex::host {

struct Value {
  int64_t integer = 0;
  double real = 0;
  Tensor tensor;
  std::vector<Value> items;
};

void read(Value* value, bool& flag) { flag = value->real != 0; }
void read(Value* value, int64_t& number) { number = value->integer; }
void read(Value* value, double& number) { number = value->real; }
void read(Value* value, char*& data) { data = value->tensor.data; }
void read(Value* value, Buffer& buffer) { buffer = value->tensor; }
void read(Value* value, Tensor& tensor) { tensor = value->tensor; }
void run_unlocked(const std::function<void()>& work) { work(); }

std::vector<Value*> items(Value* sequence) {
  std::vector<Value*> values;
  for (Value& item : sequence->items) values.push_back(&item);
  return values;
}

namespace {

enum class Kind : int64_t { none, integer, real, tensor, sequence };

void receive(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

template <class T = int64_t>
T receive() {
  T value;
  receive(&value, sizeof value);
  return value;
}

std::string receive_bytes() {
  std::string bytes(receive(), 0);
  receive(bytes.data(), bytes.size());
  return bytes;
}

Value receive_value(std::vector<std::string>& storages) {
  Value value;
  const Kind kind = receive<Kind>();
  if (kind == Kind::integer) value.real = value.integer = receive();
  if (kind == Kind::real) value.real = receive<double>();
  if (kind == Kind::tensor) {
    value.tensor.data = storages[receive()].data();
    value.tensor.data += receive();
    value.tensor.dtype = static_cast<DType>(receive());
    value.tensor.dims.resize(receive());
    receive(value.tensor.dims.data(), value.tensor.dims.size() * sizeof(Dim));
  }
  if (kind == Kind::sequence) {
    value.items.resize(receive());
    for (Value& item : value.items) item = receive_value(storages);
  }
  return value;
}

void serve_call() {
  const std::string name = receive_bytes();
  omp_set_num_threads(receive());
  std::vector<std::string> storages(receive());
  for (std::string& storage : storages) storage = receive_bytes();
  Value arguments = receive_value(storages);
  for (const Kernel& kernel : kernels()) {
    if (kernel.name != name || kernel.arity != arguments.items.size()) continue;
    const double result = kernel.call(items(&arguments).data());
    std::fwrite(&result, sizeof result, 1, stdout);
    for (const std::string& storage : storages) std::fwrite(storage.data(), 1, storage.size(), stdout);
    std::fflush(stdout);
    return;
  }
  throw std::invalid_argument("no kernel " + name + " takes these arguments");
}

}  // namespace
}  // namespace apex::host

int main() {
  while (true) apex::host::serve_call();
}
