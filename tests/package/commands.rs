//! The binary's commands, as a process applies them to itself.

use crate::{Rig, assert_has, support};

#[test]
fn the_machine_of_these_tests_refuses_an_attach_from_outside() {
    Rig::new().python(
        "
        import subprocess
        context()
        attach = subprocess.run([os.environ['VRAMSCOPE_BINARY'], 'attach', str(os.getpid())], capture_output=True)
        assert attach.returncode == 1 and b'cannot attach' in attach.stderr, attach
        ",
    );
}

#[test]
fn a_job_that_was_attached_to_from_outside_uses_that_tracer() {
    Rig::new().python_that_allows_ptrace(
        "
        context(); outside('attach', '--record', 'outside.vrs')
        with vramscope.measure() as m: cuda.cuMemFree_v2(alloc(8 * MiB))
        equal((mib(m.gpu), vramscope.attach().name), ((8, 0, 508, 508), 'outside.vrs'))
        equal(len({line.split()[4] for line in open('/proc/self/maps') if 'libvramscope' in line}), 1)
        ",
    );
}

#[test]
fn inspect_names_the_holders() {
    let said = Rig::new().python(
        "
        vramscope.attach()
        from arrays import Array
        history = [Array(), Array()]
        found = vramscope.inspect()
        equal([(it.paths, it.kind, it.bytes, it.device) for it in found.references], [(('history[*]',), 'variable', 32 * MiB, 0)])
        equal([process['pid'] for process in found.as_dict()['processes']], [os.getpid()])
        print(found)
        ",
    );
    assert_has(&said, &["Who holds it on GPU 0?", "32 MiB history[*]"]);
}

#[test]
fn marks_go_into_the_recording_that_was_asked_for() {
    let rig = Rig::new();
    rig.python(
        "
        context(); open('taken.vrs', 'w').write('mine')
        with raises(vramscope.Error, 'taken.vrs'): vramscope.attach('taken.vrs')
        equal(open('taken.vrs').read(), 'mine')
        equal(vramscope.attach('-naïve name.vrs').name, '-naïve name.vrs')
        with raises(vramscope.Error, 'traced already'): vramscope.attach('other.vrs')
        alloc(20 * MiB); vramscope.mark('größer'); vramscope.mark('a')
        with raises(TypeError, 'is a str'): vramscope.mark(3)
        vramscope.detach(); vramscope.detach()
        while 'vramscope-ring' in open('/proc/self/maps').read(): time.sleep(0.01)
        ",
    );
    let report = rig.sandbox.json(&["report", "--json"]);
    assert_eq!([&report["marks"][0]["name"], &report["marks"][1]["name"]], ["größer", "a"]);
    assert_eq!(report["marks"][0]["processes"][0]["gpu"][0]["total"], 520 * support::MIB);
    assert_eq!(report["complete"], true);
}

#[test]
fn a_process_parks_and_resumes_itself() {
    Rig::new().python(
        "
        context(); alloc(100 * MiB)
        equal((vramscope.park(), vramscope.park()), (600 * MiB, 0))
        assert 'Parked' in str(vramscope.inspect())
        with raises(vramscope.Error, 'is parked'): vramscope.release()
        equal((vramscope.resume(), vramscope.resume()), (600 * MiB, 0))
        with vramscope.measure() as m: alloc(2 * MiB)
        equal(mib(m.gpu), (2, 2, 602, 602))
        cuda.cuMemAllocManaged(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(MiB))
        with raises(vramscope.Error, 'managed memory'): vramscope.park()
        ",
    );
}

#[test]
fn with_no_gpu_the_calls_still_answer() {
    Rig::with(0).python(
        "
        vramscope.attach(); vramscope.mark('loaded')
        equal((vramscope.inspect().references, vramscope.release().steps), ([], []))
        with raises(vramscope.Error, 'cannot park'): vramscope.park()
        ",
    );
}
