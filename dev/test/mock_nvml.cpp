// A stand-in for libnvidia-ml.so.1: a busy GPU without a fan.
#include <cstring>

namespace {

int give(unsigned* out, unsigned value) {
    *out = value;
    return 0;
}

}  // namespace

extern "C" {
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* address, void** gpu) {
    *gpu = strcmp(address, "00000000:01:00.0") == 0 ? gpu : nullptr;
    return 0;
}
int nvmlDeviceGetUtilizationRates(void* /*gpu*/, unsigned* rates) { return give(rates, 97) + give(rates + 1, 40); }
int nvmlDeviceGetFanSpeed(void* /*gpu*/, unsigned* /*percent*/) { return 3; }
int nvmlDeviceGetClockInfo(void* /*gpu*/, int /*clock*/, unsigned* mhz) { return give(mhz, 1500); }
int nvmlDeviceGetMaxClockInfo(void* /*gpu*/, int /*clock*/, unsigned* mhz) { return give(mhz, 1980); }
int nvmlDeviceGetPowerUsage(void* /*gpu*/, unsigned* milliwatts) { return give(milliwatts, 650000); }
int nvmlDeviceGetPowerManagementLimit(void* /*gpu*/, unsigned* milliwatts) { return give(milliwatts, 700000); }
int nvmlDeviceGetTemperature(void* /*gpu*/, int /*sensor*/, unsigned* celsius) { return give(celsius, 61); }
int nvmlDeviceGetCurrentClocksThrottleReasons(void* /*gpu*/, unsigned long long* reasons) {
    *reasons = 0x4;
    return 0;
}
}
