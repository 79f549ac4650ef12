// A walk through the JavaScript SDK that suits old and current releases. The argument is the SDK's module, and the
// environment names the server.
import assert from 'node:assert/strict'
import { randomBytes, randomUUID } from 'node:crypto'

const { Sandbox, NotFoundError, TimeoutError } = await import(process.argv[2])
const NAME = 'a b%20+é😀漢.bin'

async function commands(sandbox) {
  const result = await sandbox.commands.run('echo $A$B $USER $PWD', { envs: { B: '2' }, cwd: '/tmp' })
  assert.equal(result.stdout, '12 user /tmp\n')
  await assert.rejects(sandbox.commands.run('id -u >&2; exit 3', { user: 'root' }), { exitCode: 3, stderr: '0\n' })
  await assert.rejects(sandbox.commands.run('sleep 600', { timeoutMs: 1000 }), TimeoutError)
  const shown = []
  const terminal = await sandbox.pty.create({ rows: 24, cols: 80, onData: (data) => shown.push(data) })
  await sandbox.pty.resize(terminal.pid, { rows: 30, cols: 100 })
  await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
  await terminal.wait()
  assert.match(Buffer.concat(shown).toString(), /30 100/)
}

async function files(sandbox) {
  const content = randomBytes(1 << 20)
  const event = Promise.withResolvers()
  await sandbox.files.makeDir('d')
  const watch = await sandbox.files.watchDir('d', event.resolve)
  await sandbox.files.write(`d/${NAME}`, new Blob([content]))
  assert.equal((await event.promise).name, NAME)
  await watch.stop()
  assert.deepEqual((await sandbox.files.list('d')).map((entry) => entry.name), [NAME])
  assert.ok(content.equals(await sandbox.files.read(`d/${NAME}`, { format: 'bytes' })))
  const signed = await fetch(await sandbox.downloadUrl(`d/${NAME}`))
  assert.ok(content.equals(Buffer.from(await signed.arrayBuffer())))
  await assert.rejects(sandbox.files.read('missing'), NotFoundError)
}

async function life(sandbox, metadata) {
  const waiting = await sandbox.commands.run('read line; echo $line', { background: true, stdin: true, timeoutMs: 0 })
  await waiting.disconnect()
  await sandbox.setTimeout(900_000)
  assert.equal(await sandbox.pause(), true)
  const listed = await Sandbox.list({ query: { metadata, state: ['running', 'paused'] } }).nextItems()
  assert.deepEqual(listed.map((each) => [each.sandboxId, each.state, each.metadata]), [[sandbox.sandboxId, 'paused', metadata]])
  assert.equal(await sandbox.isRunning(), false)
  const again = await Sandbox.connect(sandbox.sandboxId)
  await again.commands.sendStdin(waiting.pid, 'still here\n')
  assert.equal((await (await again.commands.connect(waiting.pid)).wait()).stdout, 'still here\n')
  assert.equal((await again.getInfo()).state, 'running')
  assert.ok((await again.getMetrics()).at(-1).memTotal > 0)
  const { snapshotId } = await again.createSnapshot()
  assert.deepEqual((await again.listSnapshots().nextItems()).map((each) => each.snapshotId), [snapshotId])
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true)
  if (again.fork) {
    const [child] = await again.fork()
    assert.equal(await child.files.exists(`d/${NAME}`), true)
    await child.kill()
  }
}

const metadata = { 'tour &=%+é': `${randomUUID()} &=%41+😀` }
const sandbox = await Sandbox.create({ timeoutMs: 600_000, metadata, envs: { A: '1' } })
try {
  await commands(sandbox)
  await files(sandbox)
  await life(sandbox, metadata)
} finally {
  await sandbox.kill()
}
assert.equal(await Sandbox.kill(sandbox.sandboxId), false)
console.log('toured')
