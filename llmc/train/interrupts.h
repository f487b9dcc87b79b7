// Signals and clocks: the reasons, besides the step's number, to save or to stop.
#pragma once

namespace llmc {

// Until one exists, signals have their usual effect, so Ctrl-C during start-up ends the program at once.
// From then on, SIGTERM, SIGINT and SIGHUP ask for a stop, a second one exits at once, and SIGUSR1 asks for a save.
class Interrupts {
public:
    // Minutes of 0 are off. `start` is the time, by now(), from which they count.
    Interrupts(double start, double save_minutes, double max_minutes);

    // Throws Stopped if a signal has come. For the middle of work that may be abandoned.
    void check_signals() const;

    // Also if time is up. For the end of a step, so that every run makes progress.
    void check_signals_and_clock() const;

    bool save_wanted() const;
    void saved();

private:
    double start_, save_minutes_, max_minutes_, last_save_;
};

}  // namespace llmc
