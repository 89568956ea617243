# Cross-compiles the CPU kernels for aarch64, with the flags of the wheel, into build/arm/host.
ARM_CXX := aarch64-linux-gnu-g++
ARM_FLAGS = $(shell $(PYTHON) -c "import runpy; print(runpy.run_path('csrc/cpu/build.py')['FLAGS'])")
ARM_SOURCES := $(filter-out %/module.cpp,$(wildcard csrc/cpu/*.cpp)) tests/arm/host.cpp

/usr/bin/$(ARM_CXX) /usr/bin/qemu-aarch64 &:
	apt-get update -qq && apt-get install -qq --no-install-recommends g++-aarch64-linux-gnu qemu-user

build/arm/%.o: %.cpp $(wildcard csrc/cpu/*.h csrc/cpu/isa/neon.h) | /usr/bin/$(ARM_CXX) $(VENV)/ready
	@mkdir -p $(@D)
	$(ARM_CXX) $(ARM_FLAGS) -Icsrc/cpu -c $< -o $@

build/arm/host: $(ARM_SOURCES:%.cpp=build/arm/%.o) | /usr/bin/qemu-aarch64
	$(ARM_CXX) -static -fopenmp $^ -o $@
