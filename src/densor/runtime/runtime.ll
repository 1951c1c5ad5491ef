; Runs the stages of a custom call on XLA's thread pool. ffi.py fills in the names that start with a dollar sign.
;
; The entry point is @densor_run, at the end. For each stage, the calling thread makes a job and asks XLA's pool for
; helper threads. The caller and the helpers then claim task numbers from an atomic counter until none is left.

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @$yield_function()

; A job is the state of one running stage. Its fields are:
;   0  the next task to claim
;   1  the number of tasks that are done
;   2  a reference count of the threads that hold the job
;   3  the total number of tasks
;   4  the stage's function
;   5  the table of the buffers' addresses
;   6  the bytes to allocate for a thread's workspace, which include room to align it
%job = type { i64, i64, i64, i64, ptr, ptr, i64 }

@out_of_memory = private constant [53 x i8] c"densor could not allocate the workspace of a kernel.\00"

; Return the first aligned address after `memory`.
define private ptr @aligned(ptr %memory) {
  %beyond = getelementptr i8, ptr %memory, i64 $alignment
  %aligned = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -$alignment)
  ret ptr %aligned
}

; Return the pointer that is stored `offset` bytes past `base`.
define private ptr @pointer(ptr %base, i64 %offset) {
  %field = getelementptr i8, ptr %base, i64 %offset
  %value = load ptr, ptr %field
  ret ptr %value
}

; Call the function at offset `function` of XLA's API, and return whether it succeeded. Its argument is a struct of
; `size` bytes that holds the execution context, `first` and `second`.
define private i1 @ask(ptr %frame, i64 %function, i64 %size, ptr %first, ptr %second) {
  %arguments = alloca { i64, ptr, ptr, ptr, ptr }
  %api = call ptr @pointer(ptr %frame, i64 $CallFrame_api)
  %context = call ptr @pointer(ptr %frame, i64 $CallFrame_ctx)
  %a0 = insertvalue { i64, ptr, ptr, ptr, ptr } zeroinitializer, i64 %size, 0
  %a1 = insertvalue { i64, ptr, ptr, ptr, ptr } %a0, ptr %context, 2
  %a2 = insertvalue { i64, ptr, ptr, ptr, ptr } %a1, ptr %first, 3
  %a3 = insertvalue { i64, ptr, ptr, ptr, ptr } %a2, ptr %second, 4
  store { i64, ptr, ptr, ptr, ptr } %a3, ptr %arguments
  %callee = call ptr @pointer(ptr %api, i64 %function)
  %error = call ptr %callee(ptr %arguments)
  %ok = icmp eq ptr %error, null
  br i1 %ok, label %end, label %failed
failed:
  %drop = insertvalue { i64, ptr, ptr } { i64 24, ptr null, ptr null }, ptr %error, 2
  store { i64, ptr, ptr } %drop, ptr %arguments
  %destroy = call ptr @pointer(ptr %api, i64 $Api_XLA_FFI_Error_Destroy)
  call void %destroy(ptr %arguments)
  br label %end
end:
  ret i1 %ok
}

; Claim and run tasks until none is left.
define private void @work(ptr %job, ptr %workspace) {
entry:
  %fields = getelementptr %job, ptr %job, i32 0, i32 3
  %done = getelementptr %job, ptr %job, i32 0, i32 1
  %tasks = load i64, ptr %fields
  %code = call ptr @pointer(ptr %fields, i64 8)
  %buffers = call ptr @pointer(ptr %fields, i64 16)
  br label %claim
claim:
  %task = atomicrmw add ptr %job, i64 1 monotonic
  %left = icmp slt i64 %task, %tasks
  br i1 %left, label %run, label %end
run:
  call void %code(ptr %buffers, i64 %task, ptr %workspace)
  %before = atomicrmw add ptr %done, i64 1 release
  br label %claim
end:
  ret void
}

; Drop one reference to the job, and free it if that was the last. The caller cannot simply free the job, because a
; helper may start after the custom call has returned.
define private void @release(ptr %job) {
  %holders = getelementptr %job, ptr %job, i32 0, i32 2
  %before = atomicrmw sub ptr %holders, i64 1 acq_rel
  %last = icmp eq i64 %before, 1
  br i1 %last, label %free, label %end
free:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}

; This is what a helper thread runs. If it cannot allocate a workspace, it leaves the tasks to the other threads.
define private void @help(ptr %job) {
entry:
  %size_field = getelementptr %job, ptr %job, i32 0, i32 6
  %size = load i64, ptr %size_field
  %memory = call ptr @malloc(i64 %size)
  %no_memory = icmp eq ptr %memory, null
  br i1 %no_memory, label %end, label %join
join:
  %workspace = call ptr @aligned(ptr %memory)
  call void @work(ptr %job, ptr %workspace)
  call void @free(ptr %memory)
  br label %end
end:
  call void @release(ptr %job)
  ret void
}

; Run all tasks of one stage. The calling thread runs tasks too, and waits only for tasks that have already started, so
; a busy pool cannot deadlock it.
define private void @stage(ptr %frame, ptr %code, ptr %buffers, i64 %tasks, ptr %workspace, i64 %workspace_size) {
entry:
  %threads = alloca i64
  %many = icmp sgt i64 %tasks, 1
  br i1 %many, label %count, label %alone
count:
  %has_pool = call i1 @ask(ptr %frame, i64 $Api_XLA_FFI_ThreadPool_NumThreads, i64 32, ptr %threads, ptr null)
  br i1 %has_pool, label %allocate, label %alone
allocate:
  %job = call ptr @malloc(i64 56)
  %no_memory = icmp eq ptr %job, null
  br i1 %no_memory, label %alone, label %fill
alone:
  %task = phi i64 [0, %entry], [0, %count], [0, %allocate], [%following, %alone]
  call void %code(ptr %buffers, i64 %task, ptr %workspace)
  %following = add i64 %task, 1
  %more = icmp slt i64 %following, %tasks
  br i1 %more, label %alone, label %end
fill:
  %j0 = insertvalue %job { i64 0, i64 0, i64 1, i64 0, ptr null, ptr null, i64 0 }, i64 %tasks, 3
  %j1 = insertvalue %job %j0, ptr %code, 4
  %j2 = insertvalue %job %j1, ptr %buffers, 5
  %j3 = insertvalue %job %j2, i64 %workspace_size, 6
  store %job %j3, ptr %job
  %done = getelementptr %job, ptr %job, i32 0, i32 1
  %holders = getelementptr %job, ptr %job, i32 0, i32 2
  %available = load i64, ptr %threads
  %wanted = call i64 @llvm.smin.i64(i64 %available, i64 %tasks)
  br label %recruit
recruit:
  %working = phi i64 [1, %fill], [%one_more, %invite]
  %short = icmp slt i64 %working, %wanted
  br i1 %short, label %invite, label %join
invite:
  %held = atomicrmw add ptr %holders, i64 1 monotonic
  %one_more = add i64 %working, 1
  %accepted = call i1 @ask(ptr %frame, i64 $Api_XLA_FFI_ThreadPool_Schedule, i64 40, ptr @help, ptr %job)
  br i1 %accepted, label %recruit, label %refused
refused:
  call void @release(ptr %job)
  br label %join
join:
  call void @work(ptr %job, ptr %workspace)
  br label %wait
wait:
  %finished = load atomic i64, ptr %done acquire, align 8
  %all = icmp eq i64 %finished, %tasks
  br i1 %all, label %leave, label %yield
yield:
  %ignored = call i32 @$yield_function()
  br label %wait
leave:
  call void @release(ptr %job)
  br label %end
end:
  ret void
}

; Copy the data pointers of `count` buffers to `table`.
define private void @collect(ptr %buffers, i64 %count, ptr %table) {
entry:
  br label %test
test:
  %n = phi i64 [0, %entry], [%following, %copy]
  %more = icmp slt i64 %n, %count
  br i1 %more, label %copy, label %end
copy:
  %offset = mul i64 %n, 8
  %buffer = call ptr @pointer(ptr %buffers, i64 %offset)
  %data = call ptr @pointer(ptr %buffer, i64 $Buffer_data)
  %place = getelementptr i8, ptr %table, i64 %offset
  store ptr %data, ptr %place
  %following = add i64 %n, 1
  br label %test
end:
  ret void
}

; Answer XLA's request for the handler's API version, or else run the stages. `stages` is an array of pairs of a
; function and its number of tasks, which ends with a null function.
define ptr @densor_run(ptr %frame, ptr %stages, i64 %workspace_size) {
entry:
  %arguments = alloca { i64, ptr, ptr, i32 }
  %extension = call ptr @pointer(ptr %frame, i64 $CallFrame_extension_start)
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %execute, label %inspect
inspect:
  %type_field = getelementptr i8, ptr %extension, i64 $Extension_Base_type
  %type = load i32, ptr %type_field
  %asks = icmp eq i32 %type, $metadata_extension
  br i1 %asks, label %answer, label %execute
answer:
  %metadata = call ptr @pointer(ptr %extension, i64 $Metadata_Extension_metadata)
  %version = getelementptr i8, ptr %metadata, i64 $Metadata_api_version
  store { i64, ptr, i32, i32 } { i64 24, ptr null, i32 $major, i32 $minor }, ptr %version
  %traits = getelementptr i8, ptr %metadata, i64 $Metadata_traits
  store i32 0, ptr %traits
  ret ptr null
execute:
  %args = getelementptr i8, ptr %frame, i64 $CallFrame_args
  %rets = getelementptr i8, ptr %frame, i64 $CallFrame_rets
  %args_size = getelementptr i8, ptr %args, i64 $Args_size
  %rets_size = getelementptr i8, ptr %rets, i64 $Rets_size
  %num_args = load i64, ptr %args_size
  %num_rets = load i64, ptr %rets_size
  %total = add i64 %num_args, %num_rets
  ; One allocation holds the table of the buffers' addresses, and then this thread's workspace.
  %table_size = mul i64 %total, 8
  %size = add i64 %table_size, %workspace_size
  %table = call ptr @malloc(i64 %size)
  %no_memory = icmp eq ptr %table, null
  br i1 %no_memory, label %fail, label %fill
fail:
  store { i64, ptr, ptr, i32 } { i64 32, ptr null, ptr @out_of_memory, i32 $resource_exhausted }, ptr %arguments
  %api = call ptr @pointer(ptr %frame, i64 $CallFrame_api)
  %create = call ptr @pointer(ptr %api, i64 $Api_XLA_FFI_Error_Create)
  %error = call ptr %create(ptr %arguments)
  ret ptr %error
fill:
  %rest = getelementptr i8, ptr %table, i64 %table_size
  %workspace = call ptr @aligned(ptr %rest)
  %results = getelementptr ptr, ptr %table, i64 %num_args
  %arg_list = call ptr @pointer(ptr %args, i64 $Args_args)
  %ret_list = call ptr @pointer(ptr %rets, i64 $Rets_rets)
  call void @collect(ptr %arg_list, i64 %num_args, ptr %table)
  call void @collect(ptr %ret_list, i64 %num_rets, ptr %results)
  br label %test
test:
  %pair = phi ptr [%stages, %fill], [%following, %run]
  %code = load ptr, ptr %pair
  %over = icmp eq ptr %code, null
  br i1 %over, label %end, label %run
run:
  %tasks_field = getelementptr i8, ptr %pair, i64 8
  %tasks = load i64, ptr %tasks_field
  call void @stage(ptr %frame, ptr %code, ptr %table, i64 %tasks, ptr %workspace, i64 %workspace_size)
  %following = getelementptr i8, ptr %pair, i64 16
  br label %test
end:
  call void @free(ptr %table)
  ret ptr null
}
