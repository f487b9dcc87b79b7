#include "llmc/cli/launch.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <future>

#include "llmc/base/file.h"
#include "llmc/base/host.h"
#include "llmc/base/parallel.h"
#include "llmc/comm.h"
#include "llmc/ranks/heartbeats.h"
#include "llmc/ranks/mpi.h"

namespace llmc {
namespace {

constexpr int kDefaultPort = 12345;  // llm.c's
constexpr int kPortsAfterTorchruns = 4;

// Forks the other ranks, before there is any thread or CUDA context. Each gets a ready connection, so no port opens.
Connections start_ranks(Launch& launch) {
    Connections connections(1);
    const pid_t leader = getpid();
    fflush(nullptr);
    for (int64_t rank = 1; rank < launch.rendezvous.size; rank++) {
        auto [ours, theirs] = Socket::pair();
        const pid_t child = fork();
        if (child < 0) fail("cannot start rank {}: {}; lower --gpus", rank, errno_text());
        if (child > 0) {
            connections.push_back(std::move(ours));
            continue;
        }
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getppid() != leader) _exit(1);
        launch.local_rank = launch.rendezvous.rank = rank;
        connections.clear();
        connections.push_back(std::move(theirs));
        break;
    }
    return connections;
}

// Starts MPI with a deadline, since it would wait for a missing rank for ever.
void start_mpi(const Rendezvous& rendezvous) {
    std::promise<void> started;
    const std::future<void> alarm = std::async(std::launch::async, [&, done = started.get_future()] {
        const auto starts_within = [&](double seconds) {
            return done.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::ready;
        };
        if (starts_within(std::min(kPatienceSeconds, rendezvous.timeout))) return;
        if (rendezvous.rank == 0) explain_wait(rendezvous, "the others to start MPI");
        if (starts_within(rendezvous.timeout - kPatienceSeconds)) return;
        fprintf(stderr,
                "error: rank %ld has waited %g s for the others to start MPI; check their hosts, or raise --timeout\n",
                rendezvous.rank, rendezvous.timeout);
        _exit(1);
    });
    const std::promise<void> cancels_the_alarm_on_return = std::move(started);
    mpi::start(rendezvous.rank, rendezvous.size);
}

// "host", "host:port", an IPv6 address, or "[address]:port". The port is 0 if none is given.
std::pair<std::string, int> split_address(const std::string& text) {
    const size_t colon = text.rfind(':');
    const bool bracketed = starts_with(text, "[") && colon != std::string::npos && colon > 1 && text[colon - 1] == ']';
    if (!bracketed && (colon == std::string::npos || text.find(':') != colon)) return {text, 0};
    char* end = nullptr;
    const int64_t port = strtol(&text[colon + 1], &end, 10);
    if (colon == 0 || *end != 0 || port < 1 || port > 65535)
        fail_usage("-ps is '{}', and must be HOST or HOST:PORT, with a port from 1 to 65535", text);
    return {bracketed ? text.substr(1, colon - 2) : text.substr(0, colon), int(port)};
}

Connections meet_by_tcp(const Launch& launch, const Options& o) {
    if (!o.rendezvous_address.empty()) {
        const auto [host, port] = split_address(o.rendezvous_address);
        return meet_at(launch.rendezvous, host, port > 0 ? port : kDefaultPort, 1);
    }
    const char *host = getenv("MASTER_ADDR"), *port = getenv("MASTER_PORT");
    if (!host || !port) fail_usage("-pi tcp needs rank 0's address; give it as -ps HOST or -ps HOST:PORT");
    // torchrun keeps its own port for itself.
    const int taken = int(strtol(port, nullptr, 10) % 65536);
    return meet_at(launch.rendezvous, host,
                   taken + kPortsAfterTorchruns < 65536 ? taken + 1 : taken - kPortsAfterTorchruns,
                   kPortsAfterTorchruns);
}

Connections meet(const Launch& launch, const Options& o, bool has_mpi) {
    const bool chosen = o.rendezvous != RendezvousKind::Mpi;
    const bool has_address =
        !o.rendezvous_address.empty() || (launch.by == Launch::By::Torchrun && getenv("MASTER_ADDR"));
    if (chosen ? o.rendezvous == RendezvousKind::Tcp : !has_mpi && o.rendezvous_folder.empty() && has_address)
        return meet_by_tcp(launch, o);

    std::string host = split_address(o.rendezvous_address).first;
    if (host.empty() && launch.rendezvous.on_one_host) host = "127.0.0.1";
    if (has_mpi && !chosen) return meet_through(launch.rendezvous, host, mpi::from_rank_0);
    const std::string& folder = o.rendezvous_folder.empty() ? o.output : o.rendezvous_folder;
    if (folder.empty()) {
        fail_usage("{} ranks need a place to meet; give -o or -pf a folder that they share, or -ps rank 0's address",
                   launch.rendezvous.size);
    }
    return meet_through_folder(launch.rendezvous, host, folder);
}

}  // namespace

void with_process_group(const CommandLine& line, DType precision, const std::function<void(const Placement&)>& work) {
    const Options& options = line.options;
    Launch launch = options.command == Command::Train ? find_launch(options) : Launch();
    const Rendezvous& rendezvous = launch.rendezvous;
    allow_many_open_files();  // one or two for each rank: its connection, and its state file
    if (rendezvous.size == 1 || options.dry_run) {
        ProcessGroup group({0, rendezvous.size});
        const int64_t per_host =
            launch.by == Launch::By::Itself ? rendezvous.size : options.gpus_per_node.value_or(kDefaultGpusPerNode);
        if (rendezvous.rank == 0) work({group, launch.local_rank, std::min(rendezvous.size, per_host)});
        return;
    }
    Comm::prepare(launch.by == Launch::By::Mpirun);
    const bool has_mpi = launch.by == Launch::By::Mpirun && mpi::is_linked();
    if (has_mpi) start_mpi(rendezvous);
    Connections connections = launch.by == Launch::By::Itself ? start_ranks(launch) : meet(launch, options, has_mpi);
    if (rendezvous.rank > 0) keep_quiet();

    ProcessGroup group({rendezvous.rank, rendezvous.size},
                       std::make_unique<Heartbeats>(rendezvous, std::move(connections), launch.by != Launch::By::Hand));
    const auto leave = [&] {
        group.leave();
        if (has_mpi) mpi::finish();
        while (launch.by == Launch::By::Itself && (wait(nullptr) > 0 || errno == EINTR)) {
        }
    };
    try {
        // A rank with other flags would make other calls, and the job would hang or train nonsense.
        group.require_same({fmt::format("version {} in {}", kVersion, name_of(precision))});
        group.require_same(flags_that_ranks_share(line));
        const int64_t ranks_on_host = group.count_alike(host_name());
        share_threads(group.count_alike(host_name() + allowed_processors()), ranks_on_host);
        work({group, launch.local_rank, ranks_on_host});
    } catch (const Stopped&) {  // only ever thrown on all ranks at once
        leave();
        throw;
    } catch (const std::exception&) {
        group.abort(current_failure());
    }
    leave();
}

}  // namespace llmc
