//! The package never ends its job, and loses none of the job's exceptions.

use std::{fs, process::Command};

use crate::{Rig, support};

#[test]
fn a_measurement_that_cannot_begin_has_a_reason_also_where_warnings_are_errors() {
    Rig::with(0).python(
        "
        import io, warnings
        warnings.simplefilter('error')
        for binary, words in (('/no/such', 'cannot run /no/such'), ('/bin/echo', 'of another version')):
            os.environ['VRAMSCOPE_BINARY'] = binary
            @vramscope.measure
            def answer(): return 42
            with contextlib.redirect_stderr(io.StringIO()) as said:
                with vramscope.measure() as m: equal(answer(), 42)
            for it in (m, answer.measurement):
                equal((it.gpu.needed, it.host.needed, it.as_dict()), (None, None, {}))
                assert words in it.problem and words in str(it) and words in said.getvalue(), it
            with raises(vramscope.Error, words): vramscope.inspect()
        ",
    );
}

#[test]
fn an_audit_hook_may_refuse_any_of_our_calls_with_any_exception() {
    for python in support::pythons() {
        let rig = Rig::with(0);
        rig.job(
            &mut rig.command(&[python]),
            "
            import sys, warnings
            warnings.simplefilter('ignore')
            class Odd(BaseException): pass
            refused, kind = (), None
            def hook(event, arguments):
                if event.startswith(refused): raise kind('not here')
            sys.addaudithook(hook)
            def refuse(*events):
                global refused, kind
                for kind in (RuntimeError, PermissionError, TimeoutError, SystemExit, KeyboardInterrupt, Odd):
                    refused = events
                    with vramscope.measure() as m: pass
                    with raises(vramscope.Error, 'not here'): vramscope.mark()
                    refused = ()
                    assert m.host.needed is None and 'not here' in m.problem, (events, kind, m)
            for event in ('ctypes.', 'os.posix_spawn', 'socket.'): refuse(event)
            with vramscope.measure() as m: pass
            equal(m.problem, None)
            refuse('socket.connect')
            refuse('socket.', 'object.__getattr__')
            ",
        );
    }
}

/// A profile function raises the signal, so that it comes after each of the package's calls in turn.
#[test]
fn a_signal_handlers_exception_reaches_the_job_from_any_point_of_a_measurement() {
    for python in support::pythons() {
        let rig = Rig::with(0);
        rig.job(
            &mut rig.command(&[python]),
            "
            import functools, itertools, sys
            def plain(number, frame): raise TimeoutError('time is up')
            def forgetful(number, frame):
                del number, frame
                signal.signal(signal.SIGUSR1, signal.SIG_IGN); raise KeyError('time is up')
            def ours(*_): raise vramscope.Error('time is up')
            cases = [(plain, TimeoutError), (forgetful, KeyError), (functools.partial(ours), vramscope.Error),
                     (signal.default_int_handler, KeyboardInterrupt)]
            with vramscope.measure(): pass
            for handler, kind in cases:
                for point in itertools.count():
                    signal.signal(signal.SIGUSR1, handler)
                    calls, was_caught = itertools.count(), False
                    def interrupt(_frame, event, _argument):
                        del _frame
                        if event == 'c_return' and next(calls) == point: signal.raise_signal(signal.SIGUSR1)
                    try:
                        sys.setprofile(interrupt)
                        with vramscope.measure() as m: pass
                    except kind: was_caught = True
                    finally: sys.setprofile(None)
                    if next(calls) <= point: break
                    assert was_caught, (kind, point, m)
                assert point > 20, point
            ",
        );
    }
}

#[test]
fn a_timeout_ends_the_wait_for_a_collector_that_is_stopped_or_starting() {
    let rig = Rig::with(0);
    rig.python(
        "
        def time_is_up(number, frame): raise TimeoutError('time is up')
        def interrupted():
            signal.signal(signal.SIGALRM, time_is_up); signal.setitimer(signal.ITIMER_REAL, 0.5)
            with raises(TimeoutError, 'time is up'), vramscope.measure(): pass
        measure, real = vramscope.measure, os.environ['VRAMSCOPE_BINARY']
        with open('slow', 'w') as slow: slow.write('#!/bin/sh\\nexec sleep 60')
        os.chmod('slow', 0o700); os.environ['VRAMSCOPE_BINARY'] = './slow'
        interrupted()
        with raises(ChildProcessError, ''): os.wait()
        os.environ['VRAMSCOPE_BINARY'] = real
        with collector_stopped(): interrupted()
        with measure() as m: pass
        equal(m.problem, None)
        ",
    );
}

#[test]
fn a_detach_from_another_thread_costs_at_most_the_figures() {
    Rig::new().python(
        "
        import threading, warnings
        warnings.simplefilter('ignore')
        context()
        with vramscope.measure() as m: vramscope.detach()
        assert m.gpu.needed is None and m.problem
        def detach_often():
            for _ in range(5):
                vramscope.attach()
                with contextlib.suppress(vramscope.Error): vramscope.detach()
        (other := threading.Thread(target=detach_often)).start()
        while other.is_alive():
            with vramscope.measure() as m: cuda.cuMemFree_v2(alloc(8 * MiB))
            assert m.problem or m.gpu.needed == 8 * MiB, m
        with vramscope.measure() as m: alloc(8 * MiB)
        equal(m.gpu.needed, 8 * MiB)
        ",
    );
}

const WAITS_FOR_ALL: &str = "
    held = b'x' * (200 * MiB); reader, writer = os.pipe(); context()
    with vramscope.measure() as m: alloc(8 * MiB)
    equal(m.gpu.needed, 8 * MiB)
    os.close(writer); equal(os.read(reader, 1), b'')
    # A real context comes with threads, of which Python warns from 3.12 on.
    import warnings; warnings.simplefilter('ignore', DeprecationWarning)
    child = os.fork() or os._exit(0)
    equal(os.wait()[0], child)
    with raises(ChildProcessError, ''): os.waitpid(-1, os.WNOHANG)
    reaper = int(open(f'/proc/{own_collector()}/stat').read().split()[3])
    assert reaper != os.getpid()
    until(lambda: int(open(f'/proc/{reaper}/statm').read().split()[1]) * os.sysconf('SC_PAGESIZE') < 2 * MiB)
    vramscope.detach()
    with vramscope.measure() as m: alloc(4 * MiB)
    equal(m.gpu.needed, 4 * MiB)
    with raises(ChildProcessError, ''): os.waitpid(-1, os.WNOHANG)
";

#[test]
fn a_subreaper_is_left_no_child_and_no_copy_of_its_memory_or_files() {
    Rig::new().python(&format!("    ctypes.CDLL(None).prctl(36, 1){WAITS_FOR_ALL}"));
}

#[test]
fn nor_is_the_first_process_of_a_container() {
    let unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"];
    if !Command::new("unshare").args(&unshare[1..]).arg("true").output().is_ok_and(|it| it.status.success()) {
        return support::skip_unsupported("it needs root, and PID namespaces");
    }
    let rig = Rig::new();
    let source = format!("    equal(os.getpid(), 1){WAITS_FOR_ALL}");
    rig.job(rig.command(&unshare).arg(support::python()), &source);
}

#[test]
fn a_tracer_that_was_left_in_the_job_is_used_again_unless_it_is_another_builds() {
    let rig = Rig::with(0);
    // The tracer's name depends on its content, and this changes a letter in one of its strings.
    let mut other = fs::read(support::BINARY).unwrap();
    let places: Vec<_> = memchr::memmem::find_iter(&other, b"libvramscope-attached.so").collect();
    for place in places {
        other[place + "libvramscope-".len()] = b'A';
    }
    fs::write(rig.sandbox.path("bytes"), other).unwrap();
    // A descriptor open for writing here would leak into other tests' children, and make the program busy.
    support::succeeded(&rig.sandbox.command("install").args(["bytes", "other"]).output().unwrap());
    for (binary, is_ours) in [(support::BINARY, "True"), ("./other", "False")] {
        rig.python_that_allows_ptrace(&format!(
            "
            import warnings; warnings.simplefilter('ignore')
            outside('inspect', binary='{binary}'); outside('detach', binary='{binary}')
            with vramscope.measure() as m: pass
            assert m.problem is None if {is_ours} else 'another build' in m.problem, m
            equal(len({{line.split()[4] for line in open('/proc/self/maps') if 'libvramscope' in line}}), 1)
            outside('inspect', binary='{binary}')
            with vramscope.measure() as m: pass
            equal(m.problem, None)
            "
        ));
    }
}
