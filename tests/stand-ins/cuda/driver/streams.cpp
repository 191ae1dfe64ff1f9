// The driver's calls about streams, graphs and events.

#include <cmath>
#include <cstdlib>
#include <utility>

#include "card.h"

namespace stand_in {

namespace {

using Graph = std::vector<Work>;

class Event {
public:
    explicit Event(Card &card) : card(card) {}

    static Event &of(CUevent handle) { return *reinterpret_cast<Event *>(handle); }

    Card &card;

    // Where the event was last recorded.
    Mark mark() {
        std::lock_guard<std::mutex> lock(mutex);
        return recorded;
    }

    void record(Mark mark) {
        std::lock_guard<std::mutex> lock(mutex);
        recorded = mark;
    }

private:
    std::mutex mutex;
    Mark recorded;
};

}  // namespace

extern "C" {

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    return on_current_card([=](Card &card) {
        return answer(handle, reinterpret_cast<CUstream>(&card.new_stream(flags != CU_STREAM_NON_BLOCKING)));
    });
}

// The stream stays, as its work and the events that were recorded in it outlive it.
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream handle) {
    return on_stream(handle, [](Stream &stream) {
        if (stream.is_capturing) fault("the host waited for a stream that is capturing a graph");
        count(WAITS);
        // The empty work brings in what the null stream's order makes this stream wait for.
        stream.card.queue(stream, [] {});
        Mark::at_end_of(stream).wait();
        return stream.card.status();
    });
}

// A stream can wait for an event of either card.
CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned) {
    return on_stream(handle, [mark = Event::of(event).mark()](Stream &stream) {
        if (!mark.is_reached()) stream.card.queue(stream, [mark] { mark.wait(); });
        return CUDA_SUCCESS;
    });
}

// A graph is the work that was queued during its capture, and a launch queues that work again.
CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode) {
    return on_stream(handle, [](Stream &stream) {
        if (&stream == &stream.card.null_stream) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        stream.is_capturing = true;
        return CUDA_SUCCESS;
    });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
    return on_stream(handle, [=](Stream &stream) {
        stream.is_capturing = false;
        return answer(graph, reinterpret_cast<CUgraph>(new Graph(std::exchange(stream.captured, {}))));
    });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) {
    return answer(executable, reinterpret_cast<CUgraphExec>(new Graph(*reinterpret_cast<Graph *>(graph))));
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
    return on_stream(handle, [=](Stream &stream) {
        for (const Work &work : *reinterpret_cast<Graph *>(executable)) stream.card.queue(stream, work);
        return CUDA_SUCCESS;
    });
}

CUresult cuGraphDestroy(CUgraph graph) {
    delete reinterpret_cast<Graph *>(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    delete reinterpret_cast<Graph *>(executable);
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
    return on_stream(handle, [=](Stream &stream) {
        // Work on the null stream would have to wait for the captured work, which never runs.
        bool is_null_stream = &stream == &stream.card.null_stream;
        if (is_null_stream && stream.card.has_capturing_blocking_stream()) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
        return answer(status, stream.is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
    });
}

CUresult cuEventCreate(CUevent *handle, unsigned) {
    return on_current_card([=](Card &card) { return answer(handle, reinterpret_cast<CUevent>(new Event(card))); });
}

CUresult cuEventDestroy(CUevent handle) {
    delete &Event::of(handle);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
    return on_stream(handle, [=](Stream &stream) {
        if (&Event::of(event).card != &stream.card) {
            return refuse(CUDA_ERROR_INVALID_HANDLE, "an event was recorded on a stream of the other card");
        }
        // The empty work brings in what the null stream's order makes this stream wait for.
        stream.card.queue(stream, [] {});
        Event::of(event).record(Mark::at_end_of(stream));
        return CUDA_SUCCESS;
    });
}

CUresult cuEventQuery(CUevent handle) {
    Event &event = Event::of(handle);
    if (event.card.status() != CUDA_SUCCESS) return event.card.status();
    return event.mark().is_reached() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent handle) {
    // This variable breaks the stand-in on purpose, so that CI can show that the tests would notice.
    static const bool is_skipped = std::getenv("STAND_IN_SKIPS_EVENT_WAITS") != nullptr;
    Event &event = Event::of(handle);
    if (!event.mark().is_reached() && !is_skipped) {
        count(WAITS);
        event.mark().wait();
    }
    return event.card.status();
}

// The stand-in keeps no time, as its speed says nothing of a card's.
CUresult cuEventElapsedTime(float *milliseconds, CUevent, CUevent) { return answer(milliseconds, std::nanf("")); }

}  // extern "C"

}  // namespace stand_in
