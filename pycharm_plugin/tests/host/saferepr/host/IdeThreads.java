package saferepr.host;

import com.intellij.openapi.application.Application;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.util.Arrays;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;

/** One UI thread and a pool. Reports what the IDE would frown on as a violation. */
final class IdeThreads implements Application {
    private static final int SAMPLE_MILLIS = 20;
    private static final int SAMPLES_OF_A_FREEZE = 10;

    private final ExecutorService pool = Executors.newCachedThreadPool();
    private final ExecutorService ui = Executors.newSingleThreadExecutor(work -> new Thread(work, "UI"));
    private final AtomicInteger unfinished = new AtomicInteger();
    private volatile Thread busyUi;
    private int samplesWaiting;

    IdeThreads() {
        Executors.newSingleThreadScheduledExecutor()
            .scheduleWithFixedDelay(this::sample, 0, SAMPLE_MILLIS, TimeUnit.MILLISECONDS);
    }

    @Override
    public Future<?> executeOnPooledThread(Runnable work) {
        return pool.submit(counted(work));
    }

    @Override
    public void invokeLater(Runnable work) {
        Runnable counted = counted(work);
        ui.execute(() -> {
            busyUi = Thread.currentThread();
            counted.run();
            busyUi = null;
        });
    }

    /** Says when the plugin has nothing left to do, so that a test can assert an absence. */
    void whenIdle(Runnable then) {
        pool.submit(() -> {
            while (unfinished.get() > 0) {
                Thread.sleep(SAMPLE_MILLIS);
            }
            then.run();
            return null;
        });
    }

    void require(boolean onUi, String what) {
        if (onUi != (Thread.currentThread() == busyUi)) {
            Wire.send("violation", what + (onUi ? " off" : " on") + " the UI thread");
        }
    }

    private Runnable counted(Runnable work) {
        unfinished.incrementAndGet();
        return () -> {
            try {
                work.run();
            } catch (RuntimeException | Error error) {
                StringWriter trace = new StringWriter();
                error.printStackTrace(new PrintWriter(trace));
                Wire.send("violation", trace);
            } finally {
                unfinished.decrementAndGet();
            }
        };
    }

    /** By its state and not by the clock, since a busy machine makes any thread slow. */
    private void sample() {
        Thread thread = busyUi;
        boolean waiting = thread != null && thread.getState() != Thread.State.RUNNABLE;
        samplesWaiting = waiting ? samplesWaiting + 1 : 0;
        if (samplesWaiting == SAMPLES_OF_A_FREEZE) {
            Wire.send("violation", "the UI thread waits at " + Arrays.toString(thread.getStackTrace()));
        }
    }
}
