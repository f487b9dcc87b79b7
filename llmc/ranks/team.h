// The ranks of a job, and the small things that they agree on. Arrays go through llmc/comm.h instead.
// Every rank must make the same calls in the same order. For a rank alone they cost nothing.
#pragma once
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "llmc/base/error.h"

namespace llmc {

class Lifelines;

constexpr int64_t kMostRanks = 99999;  // a state file's name has five digits for the rank

// Each thread that talks to the other ranks has a channel of its own.
enum class Channel : char { Training = 'T', Saving = 'C' };

// Plain values as the text of a message, and back.
template <class T>
std::string bytes_of(const std::vector<T>& values) {
    return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

template <class T>
std::vector<T> values_in(const std::string& bytes) {
    std::vector<T> values(bytes.size() / sizeof(T));
    bytes.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
    return values;
}

// One rank's turn at work that is dealt out in rotation.
struct Turn {
    int64_t rank = 0, ranks = 1;
};

class Team {
public:
    // Without lifelines and with several ranks, it stands in for them all, so that a dry run can plan for them.
    explicit Team(Turn turn = {});
    Team(Turn turn, std::unique_ptr<Lifelines> lifelines);
    ~Team();

    Turn turn() const { return turn_; }
    int64_t rank() const { return turn_.rank; }
    int64_t size() const { return turn_.ranks; }
    bool leads() const { return rank() == 0; }
    bool alone() const { return !lifelines_; }

    // Rank 0 gets every rank's text, in order, and all get what it makes of them.
    using Decide = std::function<std::string(const std::vector<std::string>&)>;
    std::string exchange(const std::string& mine, const Decide& decide, Channel channel = Channel::Training);

    std::string from_leader(const std::string& text);
    void barrier() { from_leader(""); }
    int64_t least(int64_t mine);

    // How many ranks have the same text as this one.
    int64_t count_alike(const std::string& mine);

    // Added in the ranks' order, so every rank and every rerun gets the same bits.
    std::vector<double> sum(const std::vector<double>& mine);

    // Fails, naming a rank and the fact, unless all have the same.
    void require_same(const std::vector<std::string>& facts);

    // If `work` throws a Caught on any rank, all throw it as a Kind. It must not itself wait for other ranks.
    template <class Kind, class Caught = Kind>
    void together(const std::function<void()>& work, Channel channel = Channel::Training) {
        if (alone()) return work();
        std::string problem;
        try {
            work();
        } catch (const Caught& error) {
            problem = error.what();
        }
        problem = first_problem(problem, channel);
        if (!problem.empty()) throw Kind(problem);
    }

    // Marks work that may have to wait for other ranks. If it outlasts the timeout, the job ends.
    class Waiting {
    public:
        explicit Waiting(Team& team);
        Waiting(const Waiting&) = delete;
        ~Waiting();

    private:
        Lifelines* lifelines_;
    };

    // The two ways out: all together, or for one rank's failure. They return at once for a rank alone.
    void part();
    void abort(const Failure& failure);

private:
    std::string first_problem(const std::string& mine, Channel channel);

    Turn turn_;
    std::unique_ptr<Lifelines> lifelines_;
};

}  // namespace llmc
