// A GPU's sensors, through the driver's NVML library. It is loaded at run time, so no build needs it.
#pragma once
#include <memory>
#include <string>

namespace llmc {

class Telemetry {
public:
    explicit Telemetry(const std::string& pci_address);

    // Empty without NVML. A sensor that this GPU lacks reads "n/a".
    std::string read() const;

private:
    template <class... Arguments>
    bool call(const char* function, Arguments... arguments) const;

    std::unique_ptr<void, int (*)(void*)> library_;
    void* gpu_ = nullptr;
};

}  // namespace llmc
