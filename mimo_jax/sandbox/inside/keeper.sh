# The first process of a container. An image need not have Python, and a command may have used up the
# processes or removed the programs, so this uses only what is built into any sh.
#
# Each line that it reads is "all", or the mark in the environment of one command's processes. It kills
# those, and answers with the kernel's counts of kills for memory and of refused forks.

[ $$ = 1 ] || { echo "the container has no process namespace of its own" >&2; exit 1; }
exec 2>/dev/null

count() {
    key=$1 total=0
    shift
    for file; do
        [ -r "$file" ] && while read -r name value; do
            [ "$name" = "$key" ] && total=$value
        done <"$file"
    done
}

answer() {
    count oom_kill /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control
    kills=$total
    count max /sys/fs/cgroup/pids.events /sys/fs/cgroup/pids/pids.events
    echo "$kills $total"
}

load() {
    text=
    while read -r line || [ -n "$line" ]; do text=$text$line; done <"$1"
}

# Fails if the thread has ended. `layout` is where its code and its environment lie, which each exec draws
# anew. It starts with 0 until the exec is done.
inspect() {
    load "$1/stat"
    set -- ${text##*") "}
    layout="${24} ${48}"
    [ "${1:-Z}" != Z ]
}

# An exec cuts the reading short, so it is done again. sh reads a byte at a time, so the bound is in bytes.
read_environment() {
    environment= budget=100000
    inspect "$1" || return 1
    while [ "$budget" -gt 0 ]; do
        before=$layout
        load "$1/environ"
        environment=$text budget=$((budget - ${#text} - 300))
        case $environment in *"$mark"*) break ;; esac
        inspect "$1" || return 1
        case $layout in "0 "*) ;; "$before") break ;; esac
    done
    return 0
}

has_mark() {
    for thread in "$1"/task/*; do  # The first may have ended and left others.
        read_environment "$thread" && break
    done
    case $environment in *"$mark"*) ;; *) false ;; esac
}

# Any process may fork before it is looked at, so this goes on until there is no new one. The bound is for
# another command that never stops forking.
kill_marked() {
    seen=" /proc/1 " passes=0
    while [ $((passes += 1)) -le 20 ]; do
        known=$seen
        for process in /proc/[0-9]*; do
            case $seen in *" $process "*) continue ;; esac
            seen="$seen$process "
            has_mark "$process" && kill -9 "${process#/proc/}"
        done
        [ "$seen" = "$known" ] && break
    done
}

answer
while read -r mark; do
    if [ "$mark" = all ]; then
        tries=0
        while kill -9 -1 && [ $((tries += 1)) -lt 100000 ]; do
            jobs >/dev/null  # It reaps the orphans.
        done
    else
        kill_marked
        jobs >/dev/null
    fi
    answer
done
